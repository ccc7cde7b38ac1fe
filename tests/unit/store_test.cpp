#include <gmock/gmock.h>

#include "preheat/cache/installer.hpp"
#include "preheat/cache/records.hpp"
#include "preheat/cache/store/catalogue.hpp"
#include "preheat/cache/store/pack_writer.hpp"
#include "preheat/cache/store/upkeep.hpp"
#include "preheat/cache/trust.hpp"
#include "support/cache_files.hpp"
#include "support/scratch_folder.hpp"

namespace preheat {
namespace {

using std::chrono_literals::operator""h;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

const Fingerprint kOne{.fields = {{"torch", "1"}}};
const Fingerprint kTwo{.fields = {{"torch", "2"}}};

class StoreTest : public testing::Test {
 protected:
  /// One pack, in which each file is an entry.
  fs::path pack(const Files& files, const Fingerprint& fingerprint = kOne, int64_t modified = 1) const {
    store_.create();
    PackWriter writer(store_, fingerprint.id());
    for (const auto& [name, content] : files) {
      writer.begin({name, {{.size = content.size(), .modified = modified, .digest = digest_of(content)}}});
      writer.write(content);
      writer.end(true);
    }
    writer.finish();
    store_.mark_used(fingerprint);
    return writer.totals().packs.at(0);
  }

  /// What a node with an empty disk gets.
  Files unpack(const Store& store, const std::string& id) const {
    const LocalCache cache({.local = scratch_.path() / unique_token(), .folders = {{"TOOL"}}});
    cache.prepare();
    {
      Catalogue catalogue(store, id);
      Installer installer(cache);
      for (const Catalogue::Listing& listing : catalogue.listings()) catalogue.send(listing, installer);
      installer.commit({});
    }
    return files_in(cache.root());
  }
  Files unpack(const Fingerprint& fingerprint = kOne) const { return unpack(store_, fingerprint.id()); }

  static void age(const fs::path& folder, std::chrono::hours time) {
    for (const auto& item : fs::directory_iterator(folder)) {
      fs::last_write_time(item.path(), fs::last_write_time(item.path()) - time);
    }
  }

  ScratchFolder scratch_;
  CacheConfig config_{.store = scratch_.path() / "store"};
  Store store_{*config_.store, false};
};

TEST_F(StoreTest, GivesBackWhatWasPackedAndCompressesIt) {
  const Files files = {{"cuda/empty", ""},
                       {"cuda/noise", noise(kBlockSize + 5, 0)},
                       {"cuda/odd \n\xff name", "x"},
                       {"cuda/text", std::string(5 * kBlockSize, 'a')}};
  EXPECT_LT(fs::file_size(pack(files)), kBlockSize + 10'000);
  EXPECT_TRUE(unpack() == files);
  EXPECT_THAT(unpack(kTwo), IsEmpty());
}

TEST_F(StoreTest, AVersion1StoreAlwaysOpens) {
  const fs::path copy = scratch_.path() / "fixture";
  fs::copy(PREHEAT_SOURCE_DIR "/tests/data/store-v1", copy, fs::copy_options::recursive);
  const Store store(copy, true);
  const Fingerprint fingerprint{.fields = {{"python", "3.13.0"}, {"torch", "2.14.1"}}};
  const Files expected = {{"inductor/ab/cabc.py", std::string(2000, '#')},
                          {"listed/TOOL/empty", ""},
                          {"triton/KEY/add.cubin", "cubin"},
                          {"triton/KEY/add.json", "{}"}};
  EXPECT_EQ(unpack(store, fingerprint.id()), expected);
  EXPECT_EQ(summarize_store(store).caches.at(0).fingerprint.fields, fingerprint.fields);
  EXPECT_EQ(get_record({.store = copy, .allow_other_writers = true}, "a key"), "a value");
  EXPECT_THAT(verify_store(store, false).damage, IsEmpty());
}

TEST_F(StoreTest, VerifyFindsAFlipOfAnyByteAndACutAtAnyLength) {
  pack({{"cuda/a", std::string(500, 'a')}, {"cuda/b", "b"}});
  put_record(config_, "key", "value");
  const Files files = files_in(store_.top());
  ASSERT_THAT(files, SizeIs(3));
  for (const auto& [name, content] : files) {
    for (size_t offset = 0; offset < content.size(); ++offset) {
      flip_byte(store_.top() / name, offset);
      ASSERT_THAT(verify_store(store_, false).damage, SizeIs(1)) << name << " flipped at " << offset;
      fs::resize_file(store_.top() / name, offset);
      ASSERT_THAT(verify_store(store_, false).damage, SizeIs(1)) << name << " cut at " << offset;
      write_files(store_.top(), {{name, content}});
    }
  }
  EXPECT_THAT(verify_store(store_, false).damage, IsEmpty());
}

TEST_F(StoreTest, RepairLosesOnlyTheDamagedBlock) {
  Files files = {{"cuda/a", noise(kBlockSize, 1)}, {"cuda/b", noise(kBlockSize, 2)}, {"cuda/c", "c"}};
  flip_byte(pack(files), kBlockSize + 9);
  EXPECT_THAT(verify_store(store_, true).damage, SizeIs(1));
  EXPECT_THAT(verify_store(store_, false).damage, IsEmpty());
  EXPECT_EQ(summarize_store(store_).set_aside, 1);
  files.erase("cuda/b");
  EXPECT_TRUE(unpack() == files);
}

TEST_F(StoreTest, NoStoredPathLeadsOutOfItsFolder) {
  for (const char* name : {"cuda/../../out", "/out", "cuda//out", "cuda/a/.", "cuda"}) {
    const fs::path path = pack({{name, "x"}});
    EXPECT_THAT(verify_store(store_, true).damage.at(path), HasSubstr("leads out of its folder")) << name;
  }
  ByteWriter out;
  write_entry(out, {"triton/K", {{.path = "../../out"}}});
  ByteReader in(out.bytes);
  EXPECT_THROW(read_entry(in), DamagedData);

  pack({{"drafts/x", "x"}, {"tmp/not-a-header", "x"}, {"$OTHER/x", "x"}, {"cuda/a.lock", "x"}});
  EXPECT_THAT(unpack(), IsEmpty());
}

TEST_F(StoreTest, AFileAndAFolderOfOneNameDoNotStopARestore) {
  pack({{"cuda/a", "file"}, {"cuda/a/b", "inner"}, {"cuda/z", "z"}});
  EXPECT_EQ(unpack(), Files({{"cuda/a", "file"}, {"cuda/z", "z"}}));
}

TEST_F(StoreTest, CompactionKeepsTheNewestBuildOfEverything) {
  Files expected = {{"cuda/index", "19"}};
  for (int run = 0; run < 20; ++run) {
    const std::string number = std::to_string(run);
    pack({{"cuda/index", number}, {"cuda/" + number, number}}, kOne, run);
    expected["cuda/" + number] = number;
  }
  Catalogue late(store_, kOne.id());
  Catalogue(store_, kOne.id()).compact();
  EXPECT_THAT(store_.packs(kOne.id()), SizeIs(1));
  late.refresh();
  late.compact();
  EXPECT_THAT(store_.packs(kOne.id()), SizeIs(1));
  EXPECT_EQ(unpack(), expected);
}

TEST_F(StoreTest, CompactionRewritesAPackThatIsMostlySuperseded) {
  const fs::path wasteful = pack({{"cuda/index", noise(2 * kBlockSize, 1)}, {"cuda/kept", "kept"}}, kOne, 1);
  Catalogue(store_, kOne.id()).compact();
  EXPECT_TRUE(fs::exists(wasteful));
  pack({{"cuda/index", "new"}}, kOne, 2);
  Catalogue(store_, kOne.id()).compact();
  EXPECT_FALSE(fs::exists(wasteful));
  EXPECT_EQ(unpack(), Files({{"cuda/index", "new"}, {"cuda/kept", "kept"}}));
}

TEST_F(StoreTest, AFullPackIsClosedAndTheNextBegun) {
  constexpr int kFull = 100'000;
  Files files;
  for (int number = 0; number <= kFull; ++number) files["cuda/" + std::to_string(number)] = "x";
  pack(files);
  const Verification found = verify_store(store_, false);
  EXPECT_EQ(found.packs, 2);
  EXPECT_EQ(found.entries, kFull + 1);
  EXPECT_THAT(found.damage, IsEmpty());
}

TEST_F(StoreTest, TrimsByAgeOfUse) {
  age(pack({{"cuda/a", "a"}}, kOne).parent_path(), 100h);
  age(pack({{"cuda/b", "b"}}, kTwo).parent_path(), 100h);
  put_record(config_, "read", "1");
  put_record(config_, "unread", "2");
  age(store_.records(), 100h);
  store_.mark_used(kTwo);
  get_record(config_, "read");

  trim_store(store_, {.older_than = 50h});
  EXPECT_THAT(store_.cache_ids(), testing::ElementsAre(kTwo.id()));
  EXPECT_THAT(unpack(kTwo), SizeIs(1));
  EXPECT_EQ(get_record(config_, "read"), "1");
  EXPECT_EQ(get_record(config_, "unread"), std::nullopt);
}

TEST_F(StoreTest, TrimsBySizeFromTheOldestPackOfTheLeastUsedCache) {
  age(pack({{"cuda/old", noise(10'000, 1)}}, kOne).parent_path(), 9h);
  age(pack({{"cuda/unused", noise(10'000, 2)}}, kTwo).parent_path(), 5h);
  pack({{"cuda/new", noise(10'000, 3)}}, kOne);
  EXPECT_EQ(trim_store(store_, {.max_size = 25'000}).packs, 1);
  EXPECT_THAT(unpack(kOne), SizeIs(2));
  EXPECT_LE(trim_store(store_, {.max_size = 15'000}).stored_bytes, 15'000);
  EXPECT_THAT(unpack(kOne), testing::ElementsAre(testing::Key("cuda/new")));
  trim_store(store_, {.max_size = 0});
  EXPECT_THAT(files_in(store_.top()), IsEmpty());
}

TEST_F(StoreTest, TrimSparesAPublishInProgress) {
  write_files(store_.incoming(), {{"abandoned", "x"}});
  age(store_.incoming(), 2h);
  IncomingFile live(store_);
  EXPECT_EQ(trim_store(store_, {.max_size = 0}).freed_bytes, 1);
  EXPECT_NO_THROW(live.commit(store_.records() / "r"));
}

TEST_F(StoreTest, RecordsAreReplacedAndNeverReadDamaged) {
  EXPECT_FALSE(put_record({}, "key", "no store"));
  EXPECT_EQ(get_record(config_, "key"), std::nullopt);
  put_record(config_, "../key", "first");
  put_record(config_, "../key", "second");
  EXPECT_EQ(get_record(config_, "../key"), "second");
  flip_byte(stored_files(store_.records()).at(0).path, 9);
  EXPECT_EQ(get_record(config_, "../key"), std::nullopt);
  EXPECT_THAT(verify_store(store_, false).damage, IsEmpty());
}

TEST_F(StoreTest, IsPrivateUnlessItsOwnerSharesIt) {
  pack({{"cuda/a", "a"}});
  for (const auto& item : fs::recursive_directory_iterator(scratch_.path())) {
    EXPECT_EQ(item.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << item.path();
  }
  put_record(config_, "key", "value");
  fs::permissions(store_.top(), fs::perms::owner_all | fs::perms::group_all);
  EXPECT_THROW(Store(store_.top(), false), UntrustedFolder);
  EXPECT_EQ(get_record(config_, "key"), std::nullopt);
  config_.allow_other_writers = true;
  put_record(config_, "key", "value");
  EXPECT_EQ(fs::status(stored_files(store_.records()).at(0).path).permissions(), fs::perms(0660));
}

}  // namespace
}  // namespace preheat
