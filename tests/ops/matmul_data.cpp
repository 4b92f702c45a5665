#include "ops/matmul_data.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace narrowgauge::test {
namespace {

using Values = MatmulCase::Values;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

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
    values[k + k / 2] = kNan;
  }
  return values;
}

void clear_row(const std::optional<Tensor>& matrix, std::int64_t row) {
  if (matrix) {
    std::ranges::fill(bytes_in(matrix->slice(0, row, row + 1)), std::byte{0});
  }
}

QuantizedWeight weight_for(const MatmulCase& entry, Random& random) {
  QuantizedWeight weight = random.weight(entry.problem.weight, magnitudes_of(entry.values).weight);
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

}  // namespace

MatmulRows::MatmulRows(const MatmulCase& entry) {
  const Rows& rows = entry.problem.rows;
  if (rows.experts == 0) {
    return;
  }
  Random random(7);
  for (std::int32_t expert = 0, first = 0; expert < rows.experts; ++expert) {
    const std::int32_t count = entry.expert_rows[expert];
    starts_.push_back(first + (entry.narrowed ? (count + expert % 2) / 3 : 0));
    ends_.push_back(first + count - (entry.narrowed ? count / 4 : 0));
    first += count;
    origins_.experts.resize(first, expert);
    if (rows.gathered) {
      std::vector<std::int32_t> tokens = random.indices(count, rows.sources);
      std::ranges::sort(tokens);
      origins_.sources.insert(origins_.sources.end(), tokens.begin(), tokens.end());
    }
  }
  origins_.experts.resize(rows.count);
  origins_.sources.resize(rows.gathered ? rows.count : 0);
}

std::vector<std::int64_t> MatmulRows::unread_inputs(std::int64_t count) const {
  std::vector<bool> is_read(count, starts_.empty());
  for (std::int64_t row = 0; row < std::ssize(origins_.experts); ++row) {
    if (is_used(row)) {
      is_read[origins_.sources.empty() ? row : origins_.sources[row]] = true;
    }
  }
  std::vector<std::int64_t> unread;
  for (std::int64_t input = 0; input < count; ++input) {
    if (!is_read[input]) {
      unread.push_back(input);
    }
  }
  return unread;
}

MatmulInput::MatmulInput(const MatmulCase& entry)
    : case_(entry), rows_(entry), tokens_(entry.problem.prologue().rows.count) {
  if (entry.problem.input_quantized()) {
    make_codes();
    make_terms();
  } else {
    floats_ = make_floats();
  }
}

PrologueData MatmulInput::make_floats() const {
  const Prologue::Problem prologue = case_.problem.prologue();
  const Shape shape = PrologueData::source_shape(prologue);
  std::vector<float> values = float_values(case_, prologue);
  for (const std::int64_t row : rows_.unread_inputs(shape[0])) {
    std::fill_n(&values[row * shape[1]], shape[1], kNan);
  }
  return {prologue,
          values,
          {.norm_bias = case_.norm_bias},
          case_.problem.prologue_by_expert ? rows_.origins() : RowOrigins{}};
}

void MatmulInput::make_codes() {
  const Matmul::Problem& problem = case_.problem;
  if (problem.input_expanded) {
    codes_ = make_floats().expected().front();
    return;
  }
  codes_ = Random(1).codes(problem.input, {tokens_, problem.weight.k});
  if (case_.values == Values::lowest_codes) {
    std::ranges::fill(bytes_in(*codes_), std::byte{0x80});
  }
}

void MatmulInput::make_terms() {
  const Matmul::Problem& problem = case_.problem;
  const std::int64_t columns = problem.token_group_columns();
  const std::int64_t groups = columns != 0 ? ceil_div(problem.weight.k, columns) : 1;
  token_stride_ = case_.shares_scales ? 0 : groups;

  Random random(4);
  const std::int64_t count = case_.shares_scales ? groups : tokens_ * groups;
  for (std::int64_t i = 0; i < count; ++i) {
    scales_.push_back(std::exp2(random.uniform(-9, -5)));
    if (problem.has_token_zeros()) {
      zeros_.push_back(random.below(400) - 200);
    }
  }
  if (problem.weight.has_channel_offsets) {
    sums_ = random.bells(tokens_, 30);
  }
  if (!case_.shares_scales) {
    for (const std::int64_t token : rows_.unread_inputs(tokens_)) {
      scales_[term_index(token, 0)] = kNan;
    }
  }
}

void MatmulInput::place(Rig& rig, Matmul::Operands& operands) const {
  if (floats_) {
    operands.input = floats_->place(rig, case_.input);
  } else {
    operands.input = {.values = rig.input(codes_.value(), case_.input)};
    operands.input_scales.token_stride = token_stride_;
    operands.input_scales.scales = rig.input(scales_);
    operands.input_scales.zeros = rig.input(zeros_);
    operands.input_scales.sums = rig.input(sums_);
  }
  if (case_.problem.product_gathers()) {
    operands.input.gather = rig.input(rows_.origins().sources);
  }
  operands.ranges = rows_.place(rig);
}

std::vector<RowSize> MatmulInput::sizes() const {
  std::vector<RowSize> sources = source_sizes();
  if (!case_.problem.product_gathers()) {
    return sources;
  }
  std::vector<RowSize> gathered;
  for (const std::int32_t source : rows_.origins().sources) {
    gathered.push_back(sources[source]);
  }
  return gathered;
}

std::vector<RowSize> MatmulInput::source_sizes() const {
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
  return row_sizes(tensor_of(DType::f32, {tokens_, k}, values));
}

std::vector<QuantizedWeight> weights_for(const MatmulCase& entry) {
  Random random(2);
  std::vector<QuantizedWeight> weights = {weight_for(entry, random)};
  while (std::ssize(weights) < entry.problem.rows.experts) {
    weights.push_back(weight_for(entry, random));
  }
  return weights;
}

}  // namespace narrowgauge::test
