#pragma once

#include <cstdint>

#include "layers/dispatch.h"

// Bringing a product's input into the form that its kernel takes, in `Scratch::prologue`.
namespace narrowgauge {

/// Runs a prologue, after its measurement if it needs one. That uses `operands.largest`.
void measure_and_run(Context& context, const Prologue::Problem& problem,
                     Prologue::Operands operands);

/// Runs `problem.prologue()`, and returns the operands of `problem.after_prologue()`.
[[nodiscard]] Matmul::Operands stage(Context& context, const Matmul::Problem& problem,
                                     Matmul::Operands operands);
void prepare_stage(Preparation& preparation, const Matmul::Problem& problem);

/// Block-scaled codes times their block scales, in bf16, which is exact. `view` has no outer scale.
[[nodiscard]] Matrix expand(Context& context, const BlockView& view, const Matrix& codes,
                            const void* scales);
void prepare_expand(Preparation& preparation, const BlockView& view);

/// Rows of i8 or e4m3 codes.
struct CodeRows {
  std::int64_t count = 0;
  std::int64_t columns = 0;
  DType element = DType::i8;
};

/// A copy in aligned rows.
[[nodiscard]] Matrix align(Context& context, const CodeRows& rows, const Matrix& codes);
void prepare_align(Preparation& preparation, const CodeRows& rows);

/// The distance between rows of scratch that start on cache lines.
[[nodiscard]] inline std::int64_t staged_row_bytes(DType dtype, std::int64_t columns) {
  return round_up(bytes_of(dtype, columns), 128);
}

}  // namespace narrowgauge
