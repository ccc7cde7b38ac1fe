#include "preheat/cache/staged_cache.hpp"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include "preheat/cache/trust.hpp"
#include "support/cache_files.hpp"
#include "support/scratch_folder.hpp"

namespace preheat {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

class StagedCacheTest : public testing::Test {
 protected:
  StagedCacheTest() { cache_.prepare(); }

  /// The folder in which the view's caches lie as they do in the real one.
  static fs::path top_of(const StagedCache& view) { return view.folders().front().staged.parent_path(); }

  int64_t compile(const Files& files) const {
    StagedCache view(cache_);
    write_files(top_of(view), files);
    return view.install();
  }

  ScratchFolder scratch_;
  fs::path root_ = scratch_.path() / "local";
  LocalCache cache_{{.local = root_, .folders = {{"TOOL"}, {"BUILDS", {}, 1}}}};
};

TEST_F(StagedCacheTest, InstallsEntriesAndNothingElse) {
  const Files entries = {{"inductor/ab/cabc.main.so", library("code")},
                         {"inductor/fxgraph/cd/fcde/guards", "graph"},
                         {"tmp/torchinductor_me/precompiled_headers/h.h.gch", "gpch+014"},
                         {"triton/KEY/add.ttir", "ir"},
                         {"triton/KEY/__grp__add.json", "{}"},
                         {"deep_gemm/cache/kernel.a/kernel.cu", "source"},
                         {"cuda/0/1/abc", "sass"},
                         {"listed/TOOL/empty", ""}};
  Files written = {{"inductor/locks/cabc.lock", ""},
                   {"inductor/ab/.12.34.tmp", "half"},
                   {"inductor/ab/cut.main.so", library("code").substr(0, 100)},
                   {"tmp/torchinductor_me/precompiled_headers/cut.h.gch", "gpcWrite"},
                   {"tmp/torchinductor_me/other", "not a header"},
                   {"tmp/dataset", "the job's own"},
                   {"triton/KEY/tmp.pid_1_a/add.ptx", "half"},
                   {"triton/BEGUN/add.ttir", "ir"},
                   {"deep_gemm/tmp/1/kernel.cu", "half"},
                   {"listed/TOOL/build.lock", ""}};
  written.insert(entries.begin(), entries.end());
  EXPECT_EQ(compile(written), 7);
  EXPECT_EQ(files_in(root_), entries);
  EXPECT_EQ(compile({}), 0);
}

TEST_F(StagedCacheTest, LeavesOutAFileThatIsStillOpenForWriting) {
  StagedCache view(cache_);
  std::ofstream writer(top_of(view) / "listed/TOOL/growing");
  writer << "first half" << std::flush;
  EXPECT_EQ(view.install(), 0);
}

TEST_F(StagedCacheTest, KeepsNothingUnlessInstalled) {
  const Files before = {
      {"inductor/ab/cabc.py", "code"}, {"inductor/ab/a.best_config", "1"}, {"listed/TOOL/index", "1"}};
  compile(before);
  {
    const StagedCache view(cache_);
    EXPECT_EQ(files_in(top_of(view)), before);
    EXPECT_EQ(inode_of(top_of(view) / "inductor/ab/cabc.py"), inode_of(root_ / "inductor/ab/cabc.py"));
    write_files(top_of(view),
                {{"inductor/ab/new.py", "x"}, {"inductor/ab/a.best_config", "2"}, {"listed/TOOL/index", "2"}});
  }
  EXPECT_EQ(files_in(root_), before);
}

TEST_F(StagedCacheTest, TheFirstOfTwoBuildsStaysWhole) {
  StagedCache first(cache_);
  StagedCache second(cache_);
  const Files winner = {{"inductor/ab/c.so", library("1")}, {"triton/K/a.cubin", "1"}, {"listed/BUILDS/k/a", "1"}};
  write_files(top_of(first), winner);
  write_files(top_of(second),
              {{"inductor/ab/c.so", library("2")}, {"triton/K/b.cubin", "2"}, {"listed/BUILDS/k/b", "2"}});
  EXPECT_EQ(first.install(), 3);
  EXPECT_EQ(second.install(), 0);
  EXPECT_EQ(files_in(root_ / "triton"), Files({{"K/a.cubin", "1"}}));
  EXPECT_EQ(files_in(root_ / "listed"), Files({{"BUILDS/k/a", "1"}}));
  EXPECT_EQ(read_file(root_ / "inductor/ab/c.so"), library("1"));
}

TEST_F(StagedCacheTest, ARewrittenFileReplacesTheOldWithoutDisturbingItsReader) {
  compile({{"listed/TOOL/index", "old"}});
  std::ifstream reader(root_ / "listed/TOOL/index");
  EXPECT_EQ(compile({{"listed/TOOL/index", "newer"}}), 1);
  EXPECT_EQ(read_file(root_ / "listed/TOOL/index"), "newer");
  std::string seen;
  reader >> seen;
  EXPECT_EQ(seen, "old");
}

TEST_F(StagedCacheTest, HidesWhatIsDamagedOrUnfinishedSoThatItIsBuiltAgain) {
  compile({{"inductor/ab/c.py", "whole code"}});
  write_files(root_, {{"inductor/ab/c.py", "who"},
                      {"inductor/ab/c.so", library("code").substr(0, 70)},
                      {"triton/K/a.ttir", "1"},
                      {"triton/L/tmp.pid_1/a.ttir", "1"}});
  EXPECT_THAT(files_in(top_of(StagedCache(cache_))), IsEmpty());
  const Files rebuilt = {{"inductor/ab/c.py", "whole code"},
                         {"inductor/ab/c.so", library("code")},
                         {"triton/K/a.ttir", "2"},
                         {"triton/K/__grp__a.json", "{}"},
                         {"triton/L/a.cubin", "2"}};
  EXPECT_EQ(compile(rebuilt), 4);
  EXPECT_EQ(files_in(root_), rebuilt);
}

TEST_F(StagedCacheTest, TritonGroupsPointAtTheRealCache) {
  const auto group = [](const fs::path& top) {
    return R"({"child_paths":{"a.cubin":")" + (top / "triton/K/a.cubin").string() + R"("}})";
  };
  StagedCache view(cache_);
  write_files(top_of(view), {{"triton/K/a.cubin", "code"}, {"triton/K/__grp__a.json", group(top_of(view))}});
  view.install();
  EXPECT_EQ(read_file(root_ / "triton/K/__grp__a.json"), group(root_));
  EXPECT_EQ(files_in(top_of(StagedCache(cache_))).size(), 2) << "the rewrite must not pass for damage";
}

TEST_F(StagedCacheTest, StagesAFolderThatLiesElsewhere) {
  const fs::path elsewhere = scratch_.path() / "elsewhere";
  const LocalCache cache({.local = root_, .folders = {{"TOOL", elsewhere}}});
  cache.prepare();
  {
    StagedCache view(cache);
    EXPECT_EQ(view.folders().back().real, elsewhere);
    write_files(view.folders().back().staged, {{"a/b", "1"}});
    EXPECT_THAT(files_in(StagedCache(cache).folders().back().staged), IsEmpty());
    EXPECT_EQ(view.install(), 1);
  }
  EXPECT_EQ(files_in(elsewhere), Files({{"a/b", "1"}}));
}

TEST_F(StagedCacheTest, OnlyTheViewsOfDeadRunsAreSwept) {
  const pid_t child = ::fork();
  if (child == 0) {
    const StagedCache doomed(cache_);
    write_files(top_of(doomed), {{"inductor/ab/half.so", "x"}});
    ::raise(SIGKILL);
  }
  ::waitpid(child, nullptr, 0);
  ASSERT_THAT(files_in(root_ / "drafts"), testing::Contains(testing::Key(HasSubstr("half.so"))));
  {
    const StagedCache live(cache_);
    cache_.prepare();
    EXPECT_TRUE(fs::exists(top_of(live)));
  }
  EXPECT_THAT(files_in(root_), IsEmpty());
}

TEST_F(StagedCacheTest, TheCacheIsPrivateAndRefusedOnceItIsNot) {
  EXPECT_EQ(fs::status(root_).permissions(), fs::perms::owner_all);
  fs::permissions(root_, fs::perms::all);
  EXPECT_THAT([&] { cache_.prepare(); }, testing::ThrowsMessage<UntrustedFolder>(HasSubstr("written by others")));
  EXPECT_NO_THROW(LocalCache({.local = root_, .allow_other_writers = true}).prepare());
}

TEST_F(StagedCacheTest, AnotherUsersCacheIsRefused) {
  if (::chown(root_.c_str(), 4321, 4321) != 0) GTEST_SKIP() << "needs root, to give a folder away";
  EXPECT_THAT([&] { cache_.prepare(); }, testing::ThrowsMessage<UntrustedFolder>(HasSubstr("belongs to user 4321")));
}

}  // namespace
}  // namespace preheat
