#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.h"

namespace narrowgauge {

/// output[i] = scale x token_table[tokens[i]] + position_table[positions[i]], each step in fp32.
struct Embedding {
  static constexpr std::string_view kName = "embedding";

  struct Problem {
    std::int64_t tokens = 0;
    std::int64_t columns = 0;
    /// Float types.
    DType table = DType::f32;
    DType output = DType::f32;
    float scale = 1;

    [[nodiscard]] bool empty() const { return tokens == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    const std::int32_t* tokens = nullptr;
    Matrix token_table;
    const std::int32_t* positions = nullptr;
    /// Null data means none.
    Matrix position_table = {};
    Matrix output;
  };
};

}  // namespace narrowgauge
