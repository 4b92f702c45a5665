#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/numbers.h"
#include "ops/prologue_data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Residual = MatmulCase::Residual;
using Values = MatmulCase::Values;

constexpr double kF32Roundoff = 0x1p-24;

std::vector<float> input_values(const MatmulCase& entry) {
  const Matmul::Problem& problem = entry.problem;
  const std::int64_t rows = PrologueData::source_rows(problem.rows);
  const std::int64_t k = problem.weight.k;
  Random random(1);
  std::vector<float> values = is_float(problem.input)
                                  ? random.activations(rows, k, problem.norm ? 0.25F : 0)
                                  : values_of(random.codes(problem.input, {rows, k}));
  // The last column is the one most easily lost, so it gets the row's largest value.
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::span<float> columns = std::span(values).subspan(row * k, k);
    std::swap(columns.back(), *std::ranges::max_element(columns));
  }
  if (entry.values == Values::huge_inputs) {
    std::ranges::transform(values, values.begin(), [](float value) { return value * 1e7F; });
  } else if (entry.values == Values::nan_row) {
    values[k + k / 2] = std::numeric_limits<float>::quiet_NaN();
  } else if (entry.values == Values::lowest_codes) {
    std::ranges::fill(values, -128);
  }
  return values;
}

QuantizedWeight make_weight(const MatmulCase& entry) {
  QuantizedWeight weight =
      Random(2).weight(entry.problem.weight, entry.values == Values::tiny_weights ? 2e-4F : 1);
  if (entry.values == Values::lowest_codes) {
    std::ranges::fill(bytes_in(weight.codes()), std::byte{0x80});
  }
  return weight;
}

/// How far the sum of one row and one channel may be from the exact one.
///
/// Errors of the terms are independent, so they grow like the root of the sum of squares, which for
/// these operands is |x| |w| / sqrt(K). That is sqrt(K) typical terms, so every allowance below is
/// at most about one term, and a dropped term shows in many outputs.
double sum_tolerance(const Matmul::Problem& problem, const RowSize& x, const RowSize& w,
                     Device device) {
  const WeightSpec& weight = problem.weight;
  const auto k = static_cast<double>(weight.k);
  const double spread = x.euclidean * w.euclidean / std::sqrt(k);

  // Each fp32 addition rounds, and tensor cores truncate. Integer sums are exact.
  double tolerance = spread * kF32Roundoff * (problem.operand() == DType::i8 ? 16 : 64 + k);
  if (weight.has_group_scales() || (is_float(weight.element) && weight.element != problem.input)) {
    // One rounding of each weight: a hard bound up to K = 16, and nine deviations beyond.
    tolerance += 4 * x.euclidean * rounding_error(problem.input, w.euclidean / std::sqrt(k));
  }
  if (problem.operand() == DType::e4m3 && !device.is_host()) {
    // FP8 tensor cores keep about 13 bits below the largest addend, through 128 products.
    tolerance += spread * 0x1p-7;
  }
  if (problem.norm) {
    // The norm's last bit may carry the rare activation to the neighbouring value or code.
    const double step = problem.operand() == DType::i8
                            ? x.largest / 127
                            : 2 * rounding_error(problem.operand(), 1) * x.largest;
    tolerance += step * w.largest;
  }
  return tolerance;
}

class MatmulTrial : public Trial {
 public:
  explicit MatmulTrial(const MatmulCase& entry)
      : case_(entry),
        input_(entry.problem.prologue(), input_values(entry), entry.norm_bias),
        weight_(make_weight(entry)),
        residual_(Random(3).tensor(entry.problem.output,
                                   {entry.problem.rows.count, entry.problem.output_columns()})),
        channel_sizes_(row_sizes(dequantize(weight_))) {
    Random random(4);
    if (entry.bias) {
      bias_ = random.bells(entry.problem.weight.n);
    }
    if (!is_float(entry.problem.input)) {
      input_scales_ = random.bells(entry.problem.rows.count, 0.01F);
      std::ranges::transform(input_scales_, input_scales_.begin(),
                             [](float scale) { return std::abs(scale); });
    }
    measure_rows();

    // Left in fp32, so that the kernel's is the only rounding to the output type.
    MatmulCase exact = entry;
    exact.problem.output = DType::f32;
    Rig rig(Device::reference());
    expected_.push_back(run_case(rig, exact));
    if (entry.problem.epilogue.gated) {
      exact.problem.epilogue = {};
      exact.residual = Residual::none;
      ungated_ = values_of(run_case(rig, exact));
    }
  }

  [[nodiscard]] Outputs run(Rig& rig) const override { return {run_case(rig, case_)}; }

  void check(const Outputs& outputs, Device device) const override {
    const auto tolerance = [&](const Element& element) {
      const double before_rounding = epilogue_tolerance(element, device);
      return before_rounding +
             rounding_error(case_.problem.output, std::abs(element.value) + before_rounding);
    };
    EXPECT_TRUE(all_near(outputs[0], expected_[0], tolerance));
  }

 private:
  [[nodiscard]] Tensor run_case(Rig& rig, const MatmulCase& entry) const {
    const Matmul::Problem& problem = entry.problem;
    const Tensor residual = convert(residual_, problem.output);
    const Placed output =
        entry.residual == Residual::in_place
            ? rig.output(residual, entry.output)
            : rig.output(problem.output, {problem.rows.count, problem.output_columns()},
                         entry.output);
    Matmul::Operands operands = {.input = input_.place(rig, entry.input),
                                 .input_scales = {rig.input(input_scales_)},
                                 .weight = rig.input(weight_),
                                 .bias = rig.input(bias_),
                                 .output = output.matrix};
    if (entry.residual == Residual::in_place) {
      operands.residual = output.matrix;
    } else if (entry.residual == Residual::apart) {
      operands.residual = rig.input(residual, Spacing::padded);
    }
    rig.run<Matmul>(problem, operands);
    return Rig::read(output);
  }

  /// The sizes of the rows as they enter the product.
  void measure_rows() {
    const Matmul::Problem& problem = case_.problem;
    std::vector<float> scales = input_scales_;
    if (is_float(problem.input)) {
      const Outputs staged = input_.expected();
      row_sizes_ = row_sizes(staged[0]);
      scales = problem.quantizes() ? values_of(staged[1]) : std::vector<float>();
    } else {
      row_sizes_ = row_sizes(
          tensor_of(DType::f32, {problem.rows.count, problem.weight.k}, input_values(case_)));
    }
    for (std::size_t row = 0; row < scales.size(); ++row) {
      row_sizes_[row].euclidean *= scales[row];
      row_sizes_[row].largest *= scales[row];
    }
  }

  [[nodiscard]] double epilogue_tolerance(const Element& element, Device device) const {
    constexpr double kSteepestSlope = 1.13;  // GELU's
    const Matmul::Problem& problem = case_.problem;
    const auto of_channel = [&](std::int64_t channel) {
      const double bias = bias_.empty() ? 0 : std::abs(bias_[channel]);
      return sum_tolerance(problem, row_sizes_[element.row], channel_sizes_[channel], device) +
             16 * kF32Roundoff * bias;
    };
    const double residual = case_.residual == Residual::none ? 0 : Random::kBellLimit;
    const double arithmetic = 16 * kF32Roundoff * (std::abs(element.value) + residual);
    if (!problem.epilogue.gated) {
      return kSteepestSlope * of_channel(element.column) + arithmetic;
    }
    const float* pair = &ungated_[element.row * problem.weight.n + 2 * element.column];
    const double gate_error = kSteepestSlope * of_channel(2 * element.column);
    const double up_error = of_channel(2 * element.column + 1);
    return gate_error * (std::abs(pair[1]) + up_error) + up_error * std::abs(pair[0]) + arithmetic;
  }

  const MatmulCase& case_;
  PrologueData input_;
  QuantizedWeight weight_;
  Tensor residual_;
  std::vector<float> bias_;
  std::vector<float> input_scales_;
  std::vector<RowSize> channel_sizes_;
  std::vector<RowSize> row_sizes_;
  Outputs expected_;
  /// The sums of a gated case, before the gating.
  std::vector<float> ungated_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<MatmulTrial>("MatmulCases", matmul_cases());

}  // namespace
}  // namespace narrowgauge::test
