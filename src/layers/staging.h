#pragma once

#include <cstdint>

#include "layers/dispatch.h"

// Bringing a product's input into the form that its kernel takes. Rows go to `Scratch::prologue`.
namespace narrowgauge {

/// Broadcast or reversed rows are beyond a GPU's bulk copies, like unaligned ones.
[[nodiscard]] inline bool has_aligned_rows(const Matrix& matrix, DType dtype,
                                           std::int64_t columns) {
  return matrix.is_aligned() && matrix.row_bytes >= bytes_of(dtype, columns);
}

/// Runs a prologue, after its measurement if it needs one. That uses `operands.largest`.
void measure_and_run(Context& context, const Prologue::Problem& problem,
                     Prologue::Operands operands);

/// Runs `problem.prologue()`, and returns the operands of `problem.after_prologue()`.
[[nodiscard]] Matmul::Operands stage(Context& context, const Matmul::Problem& problem,
                                     Matmul::Operands operands);
void prepare_stage(Preparation& preparation, const Matmul::Problem& problem);

/// Codes times their one-byte block scales, if any, in bf16, which is exact. `view` has no outer
/// scale.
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

/// Makes fp32 of the 16-bit scales and sums that tokens may bring, in `Scratch::layer`.
class TermWidener {
 public:
  /// For `capacity` numbers in all. `one` is the int8 code 1, on the device.
  TermWidener(Context& context, std::int64_t capacity, const Tensor& one)
      : context_(context), capacity_(capacity), one_(one) {}

  /// The dense tensor's own data if it is fp32. Results stay valid together.
  [[nodiscard]] const float* operator()(const Tensor& terms);

  static void prepare(Preparation& preparation, std::int64_t capacity);

 private:
  Context& context_;
  std::int64_t capacity_;
  const Tensor& one_;
  std::int64_t used_bytes_ = 0;
};

/// The distance between rows of scratch that start on cache lines.
[[nodiscard]] inline std::int64_t staged_row_bytes(DType dtype, std::int64_t columns) {
  return round_up(bytes_of(dtype, columns), 128);
}

}  // namespace narrowgauge
