#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// A layer norm whose statistics span a run of adjacent channels in all the tokens of a sequence.
/// They are fp32, summed in any order.
struct GroupNorm {
  static constexpr std::string_view kName = "group_norm";
  /// Of one group of one sequence.
  static constexpr std::int64_t kMaxValues = std::int64_t{1} << 30;

  struct Problem {
    /// Its keys do not matter.
    BatchShape batch;
    std::int64_t groups = 1;
    std::int64_t group_columns = 1;
    DType dtype = DType::f32;
    float epsilon = 1e-5F;

    [[nodiscard]] std::int64_t columns() const { return groups * group_columns; }

    [[nodiscard]] bool empty() const { return batch.tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  /// Matrices need only be aligned to their elements.
  struct Operands {
    /// As in `BatchTables`.
    const std::int32_t* first_token = nullptr;
    Matrix input;
    /// Both `[columns()]`.
    const float* weight = nullptr;
    const float* bias = nullptr;
    Matrix output;
  };
};

}  // namespace narrowgauge
