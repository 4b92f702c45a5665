#include "ops/matmul_data.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace narrowgauge::test {
namespace {

using Values = MatmulCase::Values;

struct Magnitudes {
  float input = 1;
  float weight = 1;
};

Magnitudes magnitudes_of(Values values) {
  switch (values) {
    case Values::tiny_weights:
      return {.weight = 2e-4F};
    case Values::huge_inputs:
      return {.input = 1e7F};
    case Values::tiny_scales:
      return {.input = 0x1p80F, .weight = 0x1p-90F};
    case Values::huge_scales:
      return {.input = 0x1p-10F, .weight = 0x1p90F};
    default:
      return {};
  }
}

std::vector<float> float_values(const MatmulCase& entry, const Prologue::Problem& prologue) {
  const Shape shape = PrologueData::source_shape(prologue);
  const std::int64_t k = shape[1];
  std::vector<float> values = Random(1).activations(shape[0], k, prologue.norm ? 0.25F : 0);
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    // The last column is the one most easily lost, so it gets the row's largest value.
    const std::span<float> columns = std::span(values).subspan(row * k, k);
    std::swap(columns.back(), *std::ranges::max_element(columns));
    const bool zeros = entry.values == Values::zero_rows && row % 2 == 0;
    for (float& value : columns) {
      value *= zeros ? 0 : magnitudes_of(entry.values).input;
    }
  }
  if (entry.values == Values::nan_row) {
    values[k + k / 2] = std::numeric_limits<float>::quiet_NaN();
  }
  return values;
}

void clear_row(const std::optional<Tensor>& matrix, std::int64_t row) {
  if (matrix) {
    std::ranges::fill(bytes_in(matrix->slice(0, row, row + 1)), std::byte{0});
  }
}

}  // namespace

MatmulInput::MatmulInput(const MatmulCase& entry) : case_(entry) {
  if (entry.problem.input_quantized()) {
    make_codes();
    make_terms();
    return;
  }
  const Prologue::Problem prologue = entry.problem.prologue();
  floats_.emplace(prologue, float_values(entry, prologue),
                  PrologueVariation{.norm_bias = entry.norm_bias});
}

void MatmulInput::make_codes() {
  const Matmul::Problem& problem = case_.problem;
  if (problem.input_expanded) {
    const Prologue::Problem prologue = problem.prologue();
    codes_ = PrologueData(prologue, float_values(case_, prologue), {}).expected().front();
    return;
  }
  codes_ = Random(1).codes(problem.input, {problem.rows.count, problem.weight.k});
  if (case_.values == Values::lowest_codes) {
    std::ranges::fill(bytes_in(*codes_), std::byte{0x80});
  }
}

void MatmulInput::make_terms() {
  using enum MatmulCase::TokenOrder;
  const Matmul::Problem& problem = case_.problem;
  const std::int64_t tokens = problem.rows.count;
  const std::int64_t columns = problem.token_group_columns();
  const std::int64_t groups = columns != 0 ? ceil_div(problem.weight.k, columns) : 1;
  strides_ = {.token_stride = groups, .group_stride = columns != 0 ? 1 : 0};
  if (case_.token_order == by_group) {
    strides_ = {.token_stride = 1, .group_stride = tokens};
  } else if (case_.token_order == shared) {
    strides_.token_stride = 0;
  }

  Random random(4);
  const std::int64_t count = case_.token_order == shared ? groups : tokens * groups;
  for (std::int64_t i = 0; i < count; ++i) {
    scales_.push_back(std::exp2(random.uniform(-9, -5)));
    if (problem.has_token_zeros()) {
      zeros_.push_back(random.below(400) - 200);
    }
  }
  if (problem.weight.has_channel_offsets) {
    sums_ = random.bells(tokens, 30);
  }
}

void MatmulInput::place(Rig& rig, Matmul::Operands& operands) const {
  if (floats_) {
    operands.input = floats_->place(rig, case_.input);
    return;
  }
  operands.input = {.values = rig.input(codes_.value(), case_.input)};
  operands.input_scales = strides_;
  operands.input_scales.scales = rig.input(scales_);
  operands.input_scales.zeros = rig.input(zeros_);
  operands.input_scales.sums = rig.input(sums_);
}

std::vector<RowSize> MatmulInput::sizes() const {
  if (floats_) {
    return row_sizes(floats_->unquantized());
  }
  const std::int64_t k = case_.problem.weight.k;
  const std::int64_t columns = case_.problem.token_group_columns();
  std::vector<float> values = values_of(codes_.value());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t index = term_index(i / k, columns != 0 ? i % k / columns : 0);
    values[i] =
        (values[i] - static_cast<float>(zeros_.empty() ? 0 : zeros_[index])) * scales_[index];
  }
  return row_sizes(tensor_of(DType::f32, {case_.problem.rows.count, k}, values));
}

QuantizedWeight weight_for(const MatmulCase& entry) {
  QuantizedWeight weight =
      Random(2).weight(entry.problem.weight, magnitudes_of(entry.values).weight);
  if (entry.values == Values::lowest_codes) {
    std::ranges::fill(bytes_in(weight.codes()), std::byte{0x80});
  } else if (entry.values == Values::zero_rows) {
    // Channel 0 is zero by its codes, and channel 1 has scales whose bits are zero.
    clear_row(weight.codes(), 0);
    clear_row(weight.tensors().zeros, 0);
    clear_row(weight.codes(), 1);
    clear_row(weight.scales(), 1);
  }
  return weight;
}

}  // namespace narrowgauge::test
