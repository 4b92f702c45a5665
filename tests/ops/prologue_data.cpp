#include "ops/prologue_data.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "formats/block_scales.h"
#include "formats/numbers.h"
#include "ops/scale_layouts.h"

namespace narrowgauge::test {
namespace {

using Problem = Prologue::Problem;

std::vector<float> factors(Random& random, std::int64_t count) {
  std::vector<float> result(count);
  std::ranges::generate(result, [&] { return random.uniform(0.5F, 1.5F); });
  return result;
}

/// Room for `count` numbers, or for none.
Placed array(Rig& rig, DType dtype, std::int64_t count, bool wanted) {
  return rig.output(dtype, {wanted ? count : 0, 1});
}

template <class T>
T* first_of(const Placed& placed) {
  return placed.shape[0] == 0 ? nullptr : reinterpret_cast<T*>(placed.matrix.data);
}

/// The arrays that a quantizer writes beside its codes.
struct Terms {
  Placed scales;
  Placed zeros;
  Placed outer_scales;
  Placed sums;

  static Terms of(Rig& rig, const Problem& problem) {
    const Quantization format = problem.quantization.value_or(Quantization{});
    const std::int64_t rows = problem.rows.count;
    const auto count = [&](const Block& block) {
      const bool just_one = block.rows == Block::kWhole && problem.rows.experts == 0;
      return just_one ? std::min<std::int64_t>(rows, 1) : rows;
    };
    const ScaleMatrix scales = {.layout = problem.scale_layout,
                                .rows = count(format.block),
                                .columns = problem.scales_per_row()};
    const Block outer = problem.expands ? Block{} : format.outer_block.value_or(Block{});
    return {
        .scales =
            array(rig, format.scale_type, scales.size(), problem.quantization && !problem.expands),
        .zeros = array(rig, DType::i32, scales.size(), format.zero_points != ZeroPoints::none),
        .outer_scales = array(rig, DType::f32, count(outer), problem.expands || format.outer_block),
        .sums = array(rig, problem.sums.value_or(DType::f32), rows, problem.sums.has_value())};
  }
};

}  // namespace

Shape PrologueData::source_shape(const Problem& problem) {
  const Rows& rows = problem.rows;
  const std::int64_t sources = rows.experts != 0 ? rows.sources : rows.count + 7;
  return {rows.gathered ? sources : rows.count, problem.input_columns() * (problem.gate ? 2 : 1)};
}

PrologueData::PrologueData(const Problem& problem, const std::vector<float>& values,
                           const PrologueVariation& variation, RowOrigins origins)
    : problem_(problem),
      variation_(variation),
      values_(tensor_of(problem.input, source_shape(problem), values)),
      origins_(std::move(origins)) {
  Random random(11);
  const std::int64_t width = problem.input_columns();
  draw_origins(random);
  if (problem.norm && variation.norm_weight) {
    norm_weight_ = tensor_of(problem.norm->parameters, {1, width}, factors(random, width));
  }
  if (problem.norm && variation.norm_bias) {
    norm_bias_ = random.tensor(problem.norm->parameters, {1, width}, 0.3F);
  }
  if (problem.residual || problem.adds_after_norm) {
    residual_ = random.tensor(problem.input, {problem.rows.count, width});
  }
  draw_column_maps(random);
  if (problem.quantization) {
    given_ = problem.rows.experts != 0 ? factors(random, problem.rows.experts) : std::vector{1.0F};
    for (float& given : given_) {
      given *= given_for(*problem.quantization, problem.scaling);
    }
  }
}

void PrologueData::draw_origins(Random& random) {
  const Rows& rows = problem_.rows;
  if (rows.gathered && origins_.sources.empty()) {
    origins_.sources = random.indices(rows.count, source_shape(problem_)[0]);
  }
  if (rows.experts != 0 && origins_.experts.empty()) {
    origins_.experts = random.indices(rows.count, rows.experts);
    std::ranges::sort(origins_.experts);
  }
}

void PrologueData::draw_column_maps(Random& random) {
  const std::int64_t columns = problem_.columns;
  for (std::int64_t map = 0; map < std::max<std::int64_t>(problem_.rows.experts, 1); ++map) {
    if (problem_.column_map.reordered_from) {
      order_.resize(map * stacked_columns(columns));
      for (const std::int32_t column : random.permutation(columns)) {
        order_.push_back(column < problem_.input_columns() ? column : -1);
      }
    }
    if (problem_.column_map.multiplied) {
      multipliers_.resize(map * stacked_columns(columns));
      std::ranges::copy(factors(random, columns), std::back_inserter(multipliers_));
    }
  }
}

Input PrologueData::place(Rig& rig, Spacing spacing) const {
  Input input = {.values = {},
                 .gather = rig.input(origins_.sources),
                 .norm_weight = norm_weight_ ? rig.input(*norm_weight_).data : nullptr,
                 .norm_bias = norm_bias_ ? rig.input(*norm_bias_).data : nullptr,
                 .residual = residual_ ? rig.input(*residual_, spacing) : Matrix{},
                 .order = rig.input(order_),
                 .multipliers = rig.input(multipliers_),
                 .row_experts = rig.input(origins_.experts)};
  if (problem_.column_map.strided) {
    const Matrix columns = rig.input(convert(values_.transposed(), problem_.input), spacing);
    input.values = {.data = columns.data, .row_bytes = bytes_of(problem_.input, 1)};
    input.column_bytes = columns.row_bytes;
  } else {
    input.values = rig.input(values_, spacing);
  }
  if (problem_.quantization) {
    const bool on_device = variation_.given_on_device || problem_.rows.experts != 0;
    input.given = on_device ? Given{.pointer = rig.input(given_)} : Given{.value = given_.front()};
    input.given.zero_point = problem_.quantization->zero_points != ZeroPoints::none ? -19 : 0;
  }
  return input;
}

Outputs PrologueData::run(Rig& rig, Spacing input, Spacing output) const {
  using enum PrologueVariation::Sum;
  const std::int64_t count = problem_.rows.count;
  const Placed rows = problem_.adds_after_norm
                          ? rig.output(residual_.value(), output)
                          : rig.output(problem_.output(),
                                       {problem_.measures ? 0 : count, problem_.columns}, output);
  const Terms terms = Terms::of(rig, problem_);
  const Placed largest = array(rig, DType::f32, 1, problem_.measures && count > 0);
  const PrologueVariation::Sum place_of_sum =
      problem_.residual ? variation_.residual_sum : unwanted;
  const Placed sum =
      place_of_sum == over_residual || place_of_sum == over_input
          ? rig.output(place_of_sum == over_input ? values_ : residual_.value(), input)
          : rig.output(problem_.input, {place_of_sum == apart ? count : 0, problem_.columns},
                       output);

  Prologue::Operands operands = {.input = place(rig, input),
                                 .output = rows.matrix,
                                 .scales = first_of<void>(terms.scales),
                                 .zeros = first_of<std::int32_t>(terms.zeros),
                                 .outer_scales = first_of<float>(terms.outer_scales),
                                 .sums = first_of<void>(terms.sums),
                                 .residual_sum = place_of_sum == unwanted ? Matrix{} : sum.matrix,
                                 .largest = first_of<float>(largest)};
  if (problem_.adds_after_norm) {
    operands.input.residual = rows.matrix;
  } else if (place_of_sum == over_residual) {
    operands.input.residual = sum.matrix;
  } else if (place_of_sum == over_input) {
    operands.input.values = sum.matrix;
  }
  rig.run<Prologue>(problem_, operands);
  return {Rig::read(rows),        Rig::read(terms.scales),
          Rig::read(terms.zeros), Rig::read(terms.outer_scales),
          Rig::read(terms.sums),  Rig::read(sum),
          Rig::read(largest)};
}

Outputs PrologueData::expected() const {
  Rig rig(Device::reference());
  return run(rig, Spacing::dense, Spacing::dense);
}

Tensor PrologueData::unquantized() const {
  PrologueData plain = *this;
  plain.problem_ = problem_.measurement();
  plain.problem_.measures = false;
  return plain.expected()[kRows];
}

float given_for(const Quantization& quantization, Scaling scaling) {
  constexpr float kLargestValue = 9.7F;
  const float largest_scale = quantization.outer_block ? 448 : 1;
  const float scale = kLargestValue / (largest_code(quantization.element) * largest_scale);
  if (scaling == Scaling::divisor || scaling == Scaling::multiplier) {
    return scaling == Scaling::divisor ? scale : 1 / scale;
  }
  return kLargestValue;
}

std::vector<RowSize> row_sizes(const Tensor& matrix) {
  std::vector<RowSize> sizes(rows_of(matrix));
  for (std::int64_t row = 0; row < std::ssize(sizes); ++row) {
    double squares = 0;
    for (const double value : values_of(matrix.slice(0, row, row + 1))) {
      squares += value * value;
      sizes[row].largest = std::max(sizes[row].largest, std::abs(value));
    }
    sizes[row].euclidean = std::sqrt(squares);
  }
  return sizes;
}

}  // namespace narrowgauge::test
