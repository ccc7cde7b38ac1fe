#include "preheat/cache/store_phases.hpp"

#include <fmt/format.h>

#include "preheat/cache/store/pack.hpp"
#include "preheat/cache/store/upkeep.hpp"
#include "support/cache_nodes.hpp"

namespace preheat {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

class StorePhases : public CacheNodes {
 protected:
  std::string publish() { return publish_cache(config_, cluster_, fingerprint_, journal_.emplace()).snapshot; }
  RestoreResult restore() { return restore_cache(config_, cluster_, fingerprint_, journal_.emplace()); }
  bool holds(const RestoreResult& restored, const std::string& snapshot) const {
    return holds_snapshot(config_, cluster_, fingerprint_, restored, rank_ == 0 ? snapshot : "");
  }
  void wipe() const { fs::remove_all(root_); }

  int64_t count(const std::string& field) const { return journal_->record().counts[field]; }
  /// The details of the last phase's failures and warnings.
  std::string trouble() const {
    std::string lines;
    for (const Check& check : journal_->record().checks) {
      if (check.status == Status::fail || check.warning) lines += check.detail + "\n";
    }
    return lines;
  }

  Store store() const { return {store_, false}; }
  void on_rank_0(const std::function<void()>& work) const {
    if (rank_ == 0) work();
    world_.barrier();
  }

  static Files work_of(int rank, size_t size = 100) {
    return {{fmt::format("inductor/ab/c{}.so", rank), library(noise(size, rank))},
            {fmt::format("listed/TOOL/{}/notes", rank), "some notes"}};
  }
  Files work_of_all(size_t size = 100) const {
    Files all;
    for (int rank = 0; rank <= last_; ++rank) all.merge(work_of(rank, size));
    return all;
  }

  Fingerprint fingerprint_{.fields = {{"torch", "1"}}};
  std::optional<Journal> journal_;
};

TEST_F(StorePhases, WipedNodesGetWhatAnyNodeBuiltFromOneReader) {
  if (rank_ != 0) config_.cache.store = scratch_.path() / "unreachable";
  compile(work_of(rank_));
  const std::string snapshot = publish();
  EXPECT_EQ(count("publish.entries"), rank_ == 0 ? 2 * world_.size() : 0);
  wipe();
  EXPECT_TRUE(holds(restore(), snapshot));
  EXPECT_EQ(trouble(), "");
  EXPECT_EQ(files_in(root_), work_of_all());

  EXPECT_TRUE(holds(restore(), snapshot));
  EXPECT_EQ(count("restore.files"), 0);
  EXPECT_EQ(publish(), snapshot);
  EXPECT_EQ(count("publish.entries"), 0);
}

TEST_F(StorePhases, FilesKeepTheirTimesAndTheirRightToRun) {
  const fs::path file = root_ / "listed/TOOL/program";
  write_files(root_, {{"listed/TOOL/program", "#!/bin/sh"}});
  fs::permissions(file, fs::perms::all);
  fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(5));
  const std::string expected = std::to_string(fs::last_write_time(file).time_since_epoch().count());
  publish();
  wipe();
  restore();
  EXPECT_EQ(std::to_string(fs::last_write_time(file).time_since_epoch().count()), world_.broadcast(expected, 0));
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_all);
}

TEST_F(StorePhases, DamageOnANodeIsRepairedThereAlone) {
  compile(work_of(0));
  compile(work_of(1));
  const std::string snapshot = publish();
  const Files before = files_in(root_);
  if (rank_ == last_) {
    fs::resize_file(root_ / "inductor/ab/c0.so", 80);
    flip_byte(root_ / "inductor/ab/c1.so", 80);
    fs::resize_file(root_ / "listed/TOOL/0/notes", 3);
  }
  EXPECT_TRUE(holds(restore(), snapshot));
  EXPECT_EQ(count("restore.files"), rank_ == last_ ? 3 : 0);
  EXPECT_EQ(count("restore.repaired"), rank_ == last_ ? 3 : 0);
  EXPECT_EQ(trouble().find("c0.so and 1 more: damaged") != std::string::npos, rank_ == last_) << trouble();
  EXPECT_EQ(files_in(root_), before);
}

TEST_F(StorePhases, DamageThatTheStoreCannotMendIsRemovedAndNeverPublished) {
  compile({{"inductor/ab/c.py", "code"}});
  write_files(root_, {{"inductor/ab/c.py", "co"}, {"inductor/ab/killed.so", library("code").substr(0, 70)}});
  publish();
  EXPECT_EQ(count("publish.entries"), 0);
  restore();
  EXPECT_THAT(files_in(root_), IsEmpty());
}

TEST_F(StorePhases, ANodeKeepsItsOwnSoundBuild) {
  const Files own = {{"inductor/ab/c.so", library(std::to_string(rank_))}};
  compile(own);
  const std::string snapshot = publish();
  EXPECT_TRUE(holds(restore(), snapshot));
  EXPECT_EQ(files_in(root_), own);
}

TEST_F(StorePhases, ARewriteReachesTheStoreAndThenEveryNode) {
  compile({{"listed/TOOL/index", "old"}});
  const std::string first = publish();
  if (rank_ == last_) rewrite("listed/TOOL/index", "new");
  const std::string second = publish();
  const RestoreResult restored = restore();
  EXPECT_EQ(read_file(root_ / "listed/TOOL/index"), "new");
  EXPECT_TRUE(holds(restored, second));
  EXPECT_FALSE(holds(restored, first));
}

TEST_F(StorePhases, DamageInTheStoreIsReportedSetAsideAndRebuilt) {
  compile(work_of(rank_, 2 * kBlockSize));
  const std::string snapshot = publish();
  on_rank_0([&] { flip_byte(store().packs(fingerprint_.id()).at(0), kBlockSize + 1); });
  wipe();
  EXPECT_FALSE(holds(restore(), snapshot));
  EXPECT_THAT(trouble(), rank_ == 0 ? testing::Matcher<std::string>(HasSubstr("set aside")) : "");
  Files expected = work_of_all(2 * kBlockSize);
  expected.erase("inductor/ab/c0.so");
  EXPECT_TRUE(files_in(root_) == expected);
  on_rank_0([&] { EXPECT_THAT(verify_store(store(), false).damage, IsEmpty()); });

  if (rank_ == last_) compile(work_of(0, 2 * kBlockSize));
  EXPECT_EQ(publish(), snapshot);
  EXPECT_EQ(count("publish.entries"), rank_ == 0 ? 1 : 0);
  wipe();
  EXPECT_TRUE(holds(restore(), snapshot));
}

TEST_F(StorePhases, OneNodeThatLacksATrimmedEntryDeniesTheSnapshot) {
  compile(work_of(0));
  const std::string snapshot = publish();
  on_rank_0([&] { fs::remove(store().packs(fingerprint_.id()).at(0)); });
  EXPECT_TRUE(holds(restore(), snapshot));
  if (rank_ == last_) wipe();
  EXPECT_FALSE(holds(restore(), snapshot));
}

TEST_F(StorePhases, NodesThatDifferHaveSeparateCaches) {
  fingerprint_.fields["cpu"] = std::to_string(rank_);
  compile(work_of(rank_));
  const std::string snapshot = publish();
  wipe();
  fingerprint_.fields["cpu"] = std::to_string(last_ - rank_);
  EXPECT_TRUE(holds(restore(), snapshot));
  EXPECT_EQ(files_in(root_), work_of(last_ - rank_));
  EXPECT_FALSE(holds(restore(), ""));
  if (rank_ == last_) fingerprint_.fields["cpu"] = "new";
  EXPECT_FALSE(holds(restore(), snapshot));
}

TEST_F(StorePhases, TheReadersFullDiskFailsItAlone) {
  compile(work_of(rank_, 10'000));
  publish();
  wipe();
  const FileSizeLimit limit(rank_ == 0 ? 5'000 : RLIM_INFINITY);
  restore();
  EXPECT_EQ(journal_->failed(), rank_ == 0) << trouble();
  EXPECT_EQ(files_in(root_), rank_ == 0 ? Files() : work_of_all(10'000));
}

TEST_F(StorePhases, AFullStoreFailsItsWriterAndKeepsNoPart) {
  compile(work_of(rank_, 2 * kBlockSize));
  const FileSizeLimit limit(rank_ == 0 ? kBlockSize : RLIM_INFINITY);
  EXPECT_EQ(publish(), "");
  EXPECT_EQ(journal_->failed(), rank_ == 0) << trouble();
  EXPECT_THAT(files_in(store_), IsEmpty());
}

TEST_F(StorePhases, ALinkInTheCacheIsNeitherPublishedNorFollowed) {
  const fs::path outside = scratch_.write("outside/secret", "x").parent_path();
  compile(work_of(0));
  fs::create_symlink(outside, root_ / "cuda/link");
  publish();
  EXPECT_EQ(count("publish.entries"), rank_ == 0 ? 2 : 0);
  fs::remove_all(root_ / "inductor/ab");
  fs::create_symlink(outside, root_ / "inductor/ab");
  restore();
  EXPECT_THAT(trouble(), HasSubstr("c0.so: not restored"));
  EXPECT_EQ(files_in(outside), Files({{"secret", "x"}}));
}

TEST_F(StorePhases, AStoreThatOthersCanWriteGivesNothing) {
  compile(work_of(0));
  publish();
  on_rank_0([&] { fs::permissions(store_, fs::perms::all); });
  wipe();
  restore();
  EXPECT_EQ(journal_->failed(), rank_ == 0);
  EXPECT_THAT(files_in(root_), IsEmpty());
  config_.cache.allow_other_writers = true;
  restore();
  EXPECT_EQ(files_in(root_), work_of(0));
}

}  // namespace
}  // namespace preheat
