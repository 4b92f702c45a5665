#pragma once

#include <cstdint>

#include "ops/prologue.h"

namespace narrowgauge {

/// The input as one row sees it: with the column map and the given number of its expert, if each
/// has its own. For the back ends that run on the host.
[[nodiscard]] inline Input input_of_row(const Prologue::Problem& problem, Input input,
                                        std::int64_t row) {
  if (problem.rows.experts == 0) {
    return input;
  }
  const std::int64_t expert = input.row_experts[row];
  if (problem.column_map.reordered_from) {
    input.order += expert * stacked_columns(problem.columns);
  }
  if (problem.column_map.multiplied) {
    input.multipliers += expert * stacked_columns(problem.columns);
  }
  if (input.given.pointer != nullptr) {
    input.given.pointer += expert;
  }
  return input;
}

}  // namespace narrowgauge
