#pragma once

#include <cstdint>

#include "layers/dispatch.h"

namespace narrowgauge {

/// A copy of float rows, or of those that an index picks.
struct RowCopy {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  DType dtype = DType::f32;

  [[nodiscard]] Prologue::Problem problem(bool gathered) const {
    return {.rows = {.count = rows, .gathered = gathered}, .columns = columns, .input = dtype};
  }

  /// Row i of the destination is row `picks[i]` of the source, or without picks, row i.
  void run(Context& context, const Matrix& source, const std::int32_t* picks,
           const Matrix& destination) const {
    narrowgauge::run<Prologue>(
        context, problem(picks != nullptr),
        {.input = {.values = source, .gather = picks}, .output = destination});
  }
};

}  // namespace narrowgauge
