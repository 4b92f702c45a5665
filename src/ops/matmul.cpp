#include "ops/matmul.h"

#include "formats/numbers.h"
#include "formats/weight_draft.h"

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
  if (limits.upper_bound) {
    const float bound = round_to(input, *limits.upper_bound);
    prologue.clamp = Clamp{.low = -bound, .high = bound};
  }
  prologue.power_of_two_scales = limits.power_of_two;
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

QuantizedWeight WeightLayout::unpack_row(const WeightSpec& spec, std::span<const std::byte> packed,
                                         std::int64_t row) const {
  WeightDraft draft(unpack(spec, packed));
  draft.select_rows({row});
  return draft.finish();
}

}  // namespace narrowgauge
