#include "preheat/config/batch.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {
namespace {

constexpr int64_t kMaxWarmupSteps = 10'000'000;  // a plan lists every step of the ramp

}  // namespace

BatchConfig read_batch(const Setting& section) {
  section.allow_keys(
      {"micro_batch", "seq_len", "total_tokens", "warmup_steps", "steps", "token_target", "static_graph", "dynamic"});
  BatchConfig config;
  if (const Setting* value = section.find("micro_batch")) config.micro_batch = value->integer(1);
  if (const Setting* value = section.find("seq_len")) config.seq_len = value->integer(1);
  if (const Setting* value = section.find("total_tokens")) config.total_tokens = value->integer(1);
  if (const Setting* value = section.find("steps")) config.steps = value->integer(0);
  if (const Setting* value = section.find("token_target")) config.token_target = value->integer(0);
  if (const Setting* value = section.find("static_graph")) config.static_graph = value->boolean();
  if (const Setting* value = section.find("dynamic")) config.dynamic = value->boolean();
  if (const Setting* value = section.find("warmup_steps")) {
    config.warmup_steps = value->integer(0, kMaxWarmupSteps);
    if (config.warmup_steps > 0 && !config.total_tokens) {
      value->fail("has no batch size to ramp up to; set batch.total_tokens");
    }
  }
  return config;
}

PREHEAT_ENCODE(BatchConfig, micro_batch, seq_len, total_tokens, warmup_steps, steps, token_target, static_graph,
               dynamic)

}  // namespace preheat
