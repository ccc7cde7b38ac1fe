#pragma once

#include <nlohmann/json_fwd.hpp>

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace preheat {

class Setting;

/// A dense product, or a grouped one whose groups' rows are run together or lie in padded slots.
enum class GemmKind { normal, contig, masked };

inline constexpr std::array<std::string_view, 3> kGemmKindNames = {"NORMAL", "CONTIG", "MASKED"};

/// An FP8 product of M x K inputs and `groups` weights of N x K, for any M.
struct GemmShape {
  GemmKind kind = GemmKind::normal;
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 1;

  /// "MASKED N=512 K=7168 groups=257".
  std::string text() const;
  auto operator<=>(const GemmShape&) const = default;
};

/// All that DeepGEMM asks of a GPU when it chooses a kernel.
struct GpuTarget {
  int capability = 0;  ///< 90 for compute capability 9.0.
  int sms = 0;
  int64_t l2_cache = 0;
  int64_t shared_memory = 0;  ///< The most that a block can ask for.

  /// "sm_90 with 132 SMs".
  std::string text() const;
  bool operator==(const GpuTarget&) const = default;
};

GemmShape read_gemm_shape(const Setting& item);
/// A name such as h100, "sm_90:114", or a map of the fields.
GpuTarget read_gpu_target(const Setting& target);

void to_json(nlohmann::json& out, const GemmShape& shape);
void from_json(const nlohmann::json& in, GemmShape& shape);
void to_json(nlohmann::json& out, const GpuTarget& target);
void from_json(const nlohmann::json& in, GpuTarget& target);

}  // namespace preheat
