#include "ops/matmul.h"

#include "formats/numbers.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

Rows prologue_rows(const Matmul::Problem& problem) {
  if (problem.prologue_by_expert) {
    return problem.rows;
  }
  if (problem.product_gathers()) {
    return {.count = problem.rows.sources};
  }
  return {.count = problem.rows.count, .gathered = problem.rows.gathered};
}

Rows product_rows(const Matmul::Problem& problem) {
  return problem.product_gathers() ? problem.rows : problem.rows.in_place();
}

}  // namespace

Prologue::Problem Matmul::Problem::prologue() const {
  Prologue::Problem prologue = {.rows = prologue_rows(*this),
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
  return {.rows = product_rows(*this),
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
  return with_rows(unpack(spec, packed), {row});
}

}  // namespace narrowgauge
