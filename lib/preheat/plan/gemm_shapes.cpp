#include "preheat/plan/gemm_shapes.hpp"

namespace preheat {
namespace {

using Shapes = std::vector<GemmShape>;

GemmShape dense_gemm(int64_t n, int64_t k) { return {GemmKind::normal, n, k, 1}; }

/// The gate and up projections are one product, and the down projection another.
void add_mlp(Shapes& shapes, int64_t hidden, int64_t width) {
  if (width > 0) shapes.insert(shapes.end(), {dense_gemm(2 * width, hidden), dense_gemm(hidden, width)});
}

void add_experts(Shapes& shapes, const GemmModel& model, int64_t groups) {
  const Architecture& sizes = model.architecture;
  if (sizes.routed_experts == 0) return;
  const int64_t width = sizes.expert_width / (model.tp / model.ep);
  for (const auto& [n, k] : {std::pair(2 * width, sizes.hidden), std::pair(sizes.hidden, width)}) {
    shapes.insert(shapes.end(), {{GemmKind::masked, n, k, groups}, {GemmKind::contig, n, k, groups}});
  }
}

GemmShape latent_to_keys_and_values(const Architecture& sizes, int64_t heads) {
  return dense_gemm(heads * (sizes.nope_dim + sizes.value_dim), sizes.kv_lora);
}

Shapes latent_attention(const Architecture& sizes, int64_t heads) {
  const int64_t queries = heads * (sizes.nope_dim + sizes.rope_dim);
  return {dense_gemm(sizes.q_lora + sizes.kv_lora + sizes.rope_dim, sizes.hidden),
          dense_gemm(queries, sizes.q_lora > 0 ? sizes.q_lora : sizes.hidden), latent_to_keys_and_values(sizes, heads),
          dense_gemm(sizes.hidden, heads * sizes.value_dim)};
}

Shapes grouped_query_attention(const Architecture& sizes, int64_t heads, int64_t kv_heads) {
  return {dense_gemm((heads + 2 * kv_heads) * sizes.head_dim, sizes.hidden),
          dense_gemm(sizes.hidden, heads * sizes.head_dim)};
}

}  // namespace

Shapes core_shapes(const GemmModel& model) {
  const Architecture& sizes = model.architecture;
  if (sizes.family != Architecture::Family::deepseek) return {};
  const int64_t heads = sizes.heads / model.attention_tp();
  Shapes shapes;
  // The shared experts join the routed ones only where every rank has a part of every expert.
  add_experts(shapes, model,
              model.ep == 1 ? sizes.routed_experts + sizes.shared_experts : sizes.routed_experts / model.ep);
  shapes.push_back({GemmKind::masked, sizes.kv_lora, sizes.nope_dim, heads});
  shapes.push_back({GemmKind::masked, sizes.value_dim, sizes.kv_lora, heads});
  shapes.push_back(latent_to_keys_and_values(sizes, heads));
  return shapes;
}

Shapes serving_shapes(const GemmModel& model) {
  const Architecture& sizes = model.architecture;
  if (sizes.family == Architecture::Family::unknown) return {};
  const int64_t heads = sizes.heads / model.attention_tp();
  Shapes shapes =
      sizes.family == Architecture::Family::qwen3
          ? grouped_query_attention(sizes, heads, std::max<int64_t>(1, sizes.kv_heads / model.attention_tp()))
          : latent_attention(sizes, heads);
  add_mlp(shapes, sizes.hidden, sizes.dense_width / model.tp);
  add_mlp(shapes, sizes.hidden, sizes.expert_width * sizes.shared_experts / (model.deepep ? 1 : model.tp));
  add_experts(shapes, model, sizes.routed_experts / model.ep);
  return shapes;
}

}  // namespace preheat
