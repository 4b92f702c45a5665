#pragma once

#include <string_view>
#include <vector>

#include "layers/arguments.h"
#include "layers/dispatch.h"

namespace narrowgauge {

/// A public operation whose inputs have been checked: all the steps of a prologue before it clamps
/// and quantizes. What is left is to check an output and write to it.
struct RowPass {
  std::string_view operation;
  /// Of the values that the steps yield.
  Shape shape;
  /// The axes of `shape` from this one on make a row.
  std::int64_t first_row_axis = 0;
  Prologue::Problem problem;
  Prologue::Operands operands;
  /// `x`, and whatever else an output must be apart from.
  std::vector<CheckedRows> others;

  /// A copy of `x`, to which steps may be added.
  [[nodiscard]] static RowPass over(std::string_view operation, const CheckedRows& x);

  void write(Context& context, const Tensor& y) const;

  /// In one pass if a prologue has the format, and otherwise by way of scratch.
  void write(Context& context, const QuantizedTensor& y, const QuantizeOptions& options) const;
};

/// Codes in a format, as the block operations see them.
[[nodiscard]] BlockView block_view(const QuantizedTensor& tensor, DType values);

}  // namespace narrowgauge
