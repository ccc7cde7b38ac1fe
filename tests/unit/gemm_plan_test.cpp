#include "preheat/plan/gemm_plan.hpp"

#include <fmt/format.h>

#include <numeric>

#include "preheat/plan/gemm_batches.hpp"
#include "preheat/plan/gemm_shapes.hpp"
#include "preheat/plan/gemm_sweep.hpp"
#include "support/reference_cases.hpp"
#include "support/scratch_folder.hpp"
#include "support/usage_error.hpp"

namespace preheat {

void PrintTo(const GemmShape& shape, std::ostream* out) { *out << shape.text(); }

namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::Not;
using testing::UnorderedElementsAreArray;

constexpr GemmKind kContig = GemmKind::contig;
constexpr GemmKind kMasked = GemmKind::masked;

GemmShape normal(int64_t n, int64_t k) { return {GemmKind::normal, n, k, 1}; }

/// A folder in which each model of model_sizes.jsonl lies under its hub id.
class GemmPlanTest : public testing::Test {
 protected:
  GemmPlanTest() {
    for (const nlohmann::json& item : reference_cases("model_sizes.jsonl")) add(item["model"], item["config"].dump());
  }

  void add(const std::string& model, const std::string& config) { folder_.write(model + "/config.json", config); }

  GemmConfig gemm(const std::string& section) const {
    const Config config = read_config(Setting::parse("gemm: " + section, "job.yaml", folder_.path()));
    return *decode_config(encode_config(config)).gemm;
  }

  std::vector<GemmShape> serving(const std::string& model) const {
    return plan_gemm(gemm(fmt::format("{{shapes: serving, models: [{}]}}", model))).shapes;
  }

  ScratchFolder folder_;
};

TEST_F(GemmPlanTest, CoreShapesMatchTheReference) {
  for (const nlohmann::json& item : reference_cases("gemm_shapes.jsonl")) {
    std::string model = fs::path(item["in"]["config"].get<std::string>()).stem();
    model.replace(model.find("--"), 2, "/");
    const GemmConfig config = gemm(fmt::format("{{shapes: core, models: '{}:{}'}}", model, item["in"]["tp"].dump()));
    nlohmann::json shapes;
    const nlohmann::json plan = plan_json(plan_gemm(config));
    for (const nlohmann::json& shape : plan["shapes"]) {
      shapes.push_back({shape["kind"], shape["n"], shape["k"], shape["groups"]});
    }
    EXPECT_EQ(shapes, item["out"]) << item["in"];
  }
}

TEST(GemmSweep, ValuesOfMMatchTheReference) {
  for (const nlohmann::json& item : reference_cases("m_lists.jsonl")) {
    const std::vector<int64_t> values = m_values(item["in"]["fast"], item["in"]["chunked_prefill_size"]);
    const nlohmann::json found = {{"count", values.size()},
                                  {"min", values.front()},
                                  {"max", values.back()},
                                  {"sum", std::accumulate(values.begin(), values.end(), int64_t{0})}};
    EXPECT_EQ(found, item["out"]) << item["in"];
  }
}

TEST(GemmSweep, MemoryCapsMatchTheReference) {
  for (const nlohmann::json& item : reference_cases("gemm_memory_cap.jsonl")) {
    const nlohmann::json& in = item["in"];
    EXPECT_EQ(gemm_bytes(in, in["max_m"]), item["out"]["bytes_at_max_m"]) << in;
    EXPECT_EQ(capped_m(in, in["max_m"], in["free_gib"].get<int64_t>() << 30), item["out"]["capped_m"]) << in;
  }
}

TEST_F(GemmPlanTest, ServingShapesOfDeepSeekFollowTheLaunchFlags) {
  EXPECT_THAT(serving("{model: deepseek-ai/DeepSeek-V3, tp: 8, ep: 8}"),
              UnorderedElementsAreArray<GemmShape>({normal(2112, 7168),
                                                    normal(3072, 1536),
                                                    normal(4096, 512),
                                                    normal(7168, 2048),
                                                    normal(4608, 7168),
                                                    normal(7168, 2304),
                                                    normal(512, 7168),
                                                    normal(7168, 256),
                                                    {kMasked, 4096, 7168, 32},
                                                    {kContig, 4096, 7168, 32},
                                                    {kMasked, 7168, 2048, 32},
                                                    {kContig, 7168, 2048, 32}}));
  const std::vector<GemmShape> wide =
      plan_gemm(gemm("{models: [{model: deepseek-ai/DeepSeek-V3, tp: 8, dp: 8, dp_attention: true, deepep: true}]}"))
          .shapes;
  EXPECT_THAT(wide, IsSupersetOf<GemmShape>({normal(24576, 1536),
                                             normal(32768, 512),
                                             normal(7168, 16384),
                                             normal(4096, 7168),
                                             {kMasked, 512, 128, 128}}));
  for (const GemmShape& tp_only : {normal(4096, 512), normal(512, 7168), GemmShape{kMasked, 512, 7168, 257}}) {
    EXPECT_THAT(wide, Not(Contains(tp_only)));
  }
  EXPECT_EQ(serving("{model: deepseek-ai/DeepSeek-V3, tp: 8, dp: 2}"), serving("'deepseek-ai/DeepSeek-V3:8'"));
}

TEST_F(GemmPlanTest, UncompressedQueriesAndSizesThatDeepGemmNeverGets) {
  add("lite", R"({"model_type": "deepseek_v2", "hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": null,
                  "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 64,
                  "n_shared_experts": 2, "first_k_dense_replace": 1})");
  const GemmPlan plan = plan_gemm(gemm("{models: 'lite:1'}"));
  EXPECT_THAT(
      plan.shapes,
      IsSupersetOf<GemmShape>(
          {normal(3072, 2048), normal(576, 2048), normal(21888, 2048), normal(5632, 2048), {kMasked, 2816, 2048, 66}}));
  EXPECT_THAT(plan.shapes, Not(Contains(normal(2048, 10944))));
  EXPECT_THAT(plan.notes, Contains("lite:1: SGLang does not give DeepGEMM NORMAL N=2048 K=10944 groups=1"));
}

TEST_F(GemmPlanTest, ServingShapesOfQwen3) {
  EXPECT_THAT(serving("'Qwen/Qwen3-32B-FP8:2'"),
              ElementsAre(normal(5120, 5120), normal(5120, 4096), normal(25600, 5120), normal(5120, 12800)));
  // With fewer KV heads than ranks, each rank still has one. No layer is dense.
  EXPECT_THAT(serving("{model: Qwen/Qwen3-235B-A22B-FP8, tp: 8, ep: 2}"),
              ElementsAre(normal(1280, 4096), normal(4096, 1024), GemmShape{kMasked, 768, 4096, 64},
                          GemmShape{kContig, 768, 4096, 64}, GemmShape{kMasked, 4096, 384, 64},
                          GemmShape{kContig, 4096, 384, 64}));
  EXPECT_THAT(serving("{model: Qwen/Qwen3-235B-A22B-FP8, tp: 8, dp: 4, dp_attention: true}"),
              IsSupersetOf({normal(4608, 4096), normal(4096, 4096)}));
}

TEST_F(GemmPlanTest, MergesEqualShapesAndSaysSo) {
  const GemmPlan plan = plan_gemm(gemm(R"({shapes: [core, {n: 4096, k: 512}, {kind: CONTIG, n: 64, k: 128, groups: 3}],
      models: ['deepseek-ai/DeepSeek-V3:8', 'deepseek-ai/DeepSeek-R1:8', 'moonshotai/Kimi-K2-Instruct:4']})"));
  EXPECT_EQ(plan.shapes.size(), 7 + 4 + 1);
  EXPECT_THAT(plan.notes,
              ElementsAre("deepseek-ai/DeepSeek-V3:8: 7 shapes",
                          "deepseek-ai/DeepSeek-R1:8: 7 shapes, 7 merged with those of deepseek-ai/DeepSeek-V3:8",
                          "moonshotai/Kimi-K2-Instruct:4: 7 shapes, 3 merged with those of deepseek-ai/DeepSeek-V3:8",
                          "gemm.shapes: 2 shapes, 1 merged with those of deepseek-ai/DeepSeek-V3:8"));
}

TEST_F(GemmPlanTest, EveryPublishedModelIsDerivedOrNamesWhatIsNot) {
  const std::map<std::string, std::string> underived = {
      {"deepseek-ai/DeepSeek-V3.2", "the attention indexer"},
      {"zai-org/GLM-5-FP8", "the attention indexer"},
      {"XiaomiMiMo/MiMo-V2-Flash", "the architecture MiMoV2FlashForCausalLM"},
      {"meta-llama/Meta-Llama-3.1-8B", "the architecture LlamaForCausalLM"},
      {"mistralai/Mixtral-8x7B-v0.1", "the architecture MixtralForCausalLM"},
      {"nvidia/Nemotron-H-56B-Base-8K", "the architecture NemotronHForCausalLM"},
      {"nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", "the architecture NemotronHForCausalLM"}};
  for (const nlohmann::json& item : reference_cases("model_sizes.jsonl")) {
    const std::string name = item["model"];
    const GemmConfig config = gemm(fmt::format("{{models: '{}:8'}}", name));
    const GemmPlan plan = plan_gemm(config);
    const std::string part = underived.contains(name) ? underived.at(name) : "";
    EXPECT_EQ(takes_fallback(config.models[0]), !part.empty()) << name;
    EXPECT_EQ(plan.shapes.empty(), part.starts_with("the architecture")) << name;
    EXPECT_THAT(plan.notes.back(), HasSubstr(part)) << name;
  }
}

TEST_F(GemmPlanTest, RefusesWhatDoesNotFit) {
  add("bare", R"({"model_type": "qwen3"})");
  const std::pair<const char*, const char*> cases[] = {
      {"{models: 'deepseek-ai/DeepSeek-V3:3'}", "tp 3 cannot divide its 128 attention heads; use tp 1, 2, 4, 8,"},
      {"{models: 'deepseek-ai/DeepSeek-V3'}", "must be MODEL:TP"},
      {"{models: 'deepseek-ai/DeepSeek-V3:0'}", "the tp of deepseek-ai/DeepSeek-V3:0"},
      {"{models: [{model: deepseek-ai/DeepSeek-V3, tp: 8, dp: 3, dp_attention: true}]}", "be shared out by dp 3"},
      {"{models: [{model: deepseek-ai/DeepSeek-V3, tp: 6, ep: 3}]}", "ep 3 does not divide its 256 experts"},
      {"{models: [{model: deepseek-ai/DeepSeek-V3, tp: 3, dp: 3, dp_attention: true}]}", "moe_intermediate_size"},
      {"{models: 'Qwen/Qwen3-8B:8', shapes: core}", "only DeepSeek's family has a core set"},
      {"{models: 'bare:1'}", "has no hidden_size"},
      {"{models: './absent:1'}", "neither a file nor a folder"},
      {"{shapes: [{n: 64, k: 128, groups: 2}]}", "must be CONTIG or MASKED"},
      {"{shapes: [{n: 64, k: 128}], target: a100}", "gemm.target cannot be 'a100'"},
      {"{shapes: [{n: 64, k: 128}], target: sm_90}", "needs the SM count"},
      {"{target: h100}", "names no model and no shape"}};
  for (const auto& item : cases) EXPECT_THAT([&] { plan_gemm(gemm(item.first)); }, Refuses(item.second)) << item.first;
}

TEST_F(GemmPlanTest, TargetsAreNamedOrSpelledOut) {
  const auto target = [&](const char* text) {
    return *gemm(fmt::format("{{shapes: [{{n: 64, k: 128}}], target: {}}}", text)).target;
  };
  EXPECT_EQ(target("H20").text(), "sm_90 with 78 SMs");
  EXPECT_EQ(target("'sm_90:132'"), target("h100"));
  EXPECT_EQ(target("{capability: 103, sms: 160, l2_cache: 1MiB}"), (GpuTarget{103, 160, 1 << 20, 232448}));
}

TEST(GemmBatches, KeepEverySlotBusyAndFamiliesApart) {
  std::vector<std::string> families(59, "gemm");
  families.insert(families.begin() + 5, 4, "transpose");
  const auto sizes = [&](int64_t slots) {
    std::vector<size_t> counts;
    std::multiset<size_t> dealt;
    for (const std::vector<size_t>& batch : deal_batches(families, slots)) {
      counts.push_back(batch.size());
      dealt.insert(batch.begin(), batch.end());
      for (const size_t kernel : batch) EXPECT_EQ(families[kernel], families[batch[0]]);
    }
    for (size_t kernel = 0; kernel < families.size(); ++kernel) EXPECT_EQ(dealt.count(kernel), 1);
    return counts;
  };
  EXPECT_THAT(sizes(2), ElementsAre(15, 15, 15, 14, 4));
  EXPECT_EQ(sizes(32).size(), 32);
  EXPECT_EQ(sizes(1000), std::vector<size_t>(63, 1));
}

TEST(GemmBatches, SlotsStayWithinCpusAndMemory) {
  constexpr int64_t kGibibyte = 1 << 30;
  EXPECT_EQ(compile_slots({}, 64, 500 * kGibibyte), 64);
  EXPECT_EQ(compile_slots({}, 64, 10 * kGibibyte), 10);
  EXPECT_EQ(compile_slots({.jobs = 3}, 64, 10 * kGibibyte), 3);
  EXPECT_EQ(compile_slots({}, 64, 0), 1);
}

}  // namespace
}  // namespace preheat
