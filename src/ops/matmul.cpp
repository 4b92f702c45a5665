#include "ops/matmul.h"

namespace narrowgauge {

Prologue::Problem Matmul::Problem::prologue() const {
  Prologue::Problem prologue = {.rows = rows,
                                .columns = weight.k,
                                .input = input,
                                .norm = norm,
                                .quantization = weight.scheme.activations,
                                .column_map = column_map};
  if (!prologue.quantization) {
    return prologue;
  }
  Quantization& quantization = *prologue.quantization;
  Block& outermost = quantization.outer_block ? *quantization.outer_block : quantization.block;
  if (static_scale) {
    outermost.rows = Block::kWhole;
    prologue.scaling = Scaling::divisor;
  } else if (outermost.rows == Block::kWhole) {
    prologue.scaling = Scaling::measured;
  }
  prologue.expands = !weight.code_operand();
  if (weight.has_channel_offsets) {
    prologue.sums = DType::f32;
  }
  return prologue;
}

Matmul::Problem Matmul::Problem::after_prologue() const {
  return {.rows = {.count = rows.count},
          .weight = weight,
          .input = operand(),
          .input_expanded = has_token_scales() && is_float(operand()),
          .input_aligned = true,
          .epilogue = epilogue,
          .output = output,
          .math = math};
}

}  // namespace narrowgauge
