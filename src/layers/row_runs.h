#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/check.h"

namespace narrowgauge {

/// Throws, naming `operation`, unless there are no runs, or their `rows` add up to so many.
template <class Run>
void check_runs_cover(std::string_view operation, std::span<const Run> runs, std::int64_t rows) {
  constexpr std::string_view kRule = ": the adapters' runs must cover the ";
  std::int64_t covered = 0;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const std::int64_t length = runs[index].rows;
    require(0 <= length && length <= rows - covered, operation, kRule, rows, " rows of x, got ",
            length, " in run ", index, ", after ", covered);
    covered += length;
  }
  require(runs.empty() || covered == rows, operation, kRule, rows, " rows of x, got ", covered);
}

}  // namespace narrowgauge
