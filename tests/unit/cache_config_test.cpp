#include "preheat/cache/local_cache.hpp"
#include "support/usage_error.hpp"

namespace preheat {
namespace {

using testing::Contains;
using testing::Pair;

TEST(CacheConfig, HasAStoreUnlessToldOtherwise) {
  EXPECT_THAT(config_from("{}").cache.store.value().string(), testing::EndsWith("/.cache/preheat"));
  EXPECT_EQ(config_from("cache: {store: shared}").cache.store, "/jobs/shared");
  EXPECT_EQ(config_from("cache: {store: none}").cache.store, std::nullopt);
}

TEST(CacheConfig, ListedFoldersReachEveryRankAndTheJob) {
  const Config config = decode_config(encode_config(config_from(
      "cache: {local: /l, allow_other_writers: true, folders: {A: auto, B: /b, C: {path: /c, entry_depth: 2}}}")));
  EXPECT_TRUE(config.cache.allow_other_writers);
  EXPECT_EQ(config.cache.folders.at(2).entry_depth, 2);
  EXPECT_THAT(LocalCache(config.cache).variables(),
              testing::IsSupersetOf({Pair("A", "/l/listed/A"), Pair("B", "/b"), Pair("C", "/c"),
                                     Pair("TMPDIR", "/l/tmp"), Pair("SGLANG_DG_CACHE_DIR", "/l/deep_gemm")}));
  EXPECT_THAT(LocalCache(config_from("cache: {local: /l, folders: [A]}").cache).variables(),
              Contains(Pair("A", "/l/listed/A")));
}

TEST(CacheConfig, RefusesFoldersThatCannotWork) {
  EXPECT_THAT([] { config_from("cache: {folders: [/some/path]}"); }, Refuses("must name the variable"));
  EXPECT_THAT([] { config_from("cache: {folders: [TRITON_CACHE_DIR]}"); }, Refuses("always sets"));
  EXPECT_THAT([] { config_from("cache: {folders: [A, A]}"); }, Refuses("twice"));
  EXPECT_THAT([] { config_from("cache: {local: /l, folders: {A: /l/a}}"); }, Refuses("overlaps /l"));
  EXPECT_THAT([] { config_from("cache: {folders: {A: /a, B: /a/b}}"); }, Refuses("overlaps /a"));
  EXPECT_THAT([] { config_from("cache: {local: /l, store: /l}"); }, Refuses("same folder"));
}

}  // namespace
}  // namespace preheat
