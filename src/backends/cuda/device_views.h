#pragma once

#include <bit>

#include "backends/cuda/kernels/paged_batch.h"
#include "backends/cuda/kernels/strided_rows.h"
#include "core/matrix.h"
#include "ops/paged_cache.h"

// Operands in the form that device code takes them.
namespace narrowgauge::cuda {

[[nodiscard]] inline device::StridedRows strided_rows(const Matrix& matrix) {
  return {.data = matrix.data, .row_bytes = matrix.row_bytes};
}

/// For `CacheAppend` and `Attend`.
template <class Problem, class Operands>
[[nodiscard]] device::PagedBatch paged_batch(const Problem& problem, const Operands& operands) {
  return {
      .first_token = operands.batch.first_token,
      .cached = operands.batch.cached,
      .page_table = operands.batch.page_table,
      .table_stride = operands.batch.table_stride,
      .keys = operands.cache.keys,
      .values = operands.cache.values,
      .key_value_heads = static_cast<int>(problem.heads.key_value),
      .head_size = static_cast<int>(problem.heads.size),
      .page_shift = std::countr_zero(static_cast<std::uint64_t>(problem.cache.page_tokens)),
  };
}

}  // namespace narrowgauge::cuda
