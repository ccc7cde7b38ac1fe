#pragma once

#include <cstdint>
#include <vector>

#include "preheat/config/gemm_shape.hpp"

namespace preheat {

/// The values of M that each shape is tried with, ascending.
std::vector<int64_t> m_values(bool fast, int64_t chunked_prefill_size);

/// The bytes that a product's operands take on a real GPU.
int64_t gemm_bytes(const GemmShape& shape, int64_t m);

/// `max_m`, halved until the operands fit or it is no more than 4096.
int64_t capped_m(const GemmShape& shape, int64_t max_m, int64_t free_bytes);

}  // namespace preheat
