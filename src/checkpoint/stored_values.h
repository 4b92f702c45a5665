#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/safetensors.h"

// Reading the values of small tensors, whose types and shapes are known to be right.
namespace narrowgauge {

/// Under another shape, and as `type` if they are its bits. Throws unless they are finite.
[[nodiscard]] Tensor load_finite(const StoredTensor& stored, const Shape& shape,
                                 std::optional<DType> type = {});

/// Of an i32 or i64 tensor.
[[nodiscard]] std::vector<std::int64_t> load_integers(const StoredTensor& stored);

[[nodiscard]] bool is_all_zero(const StoredTensor& stored);

}  // namespace narrowgauge
