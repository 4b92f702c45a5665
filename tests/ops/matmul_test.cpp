#include <algorithm>
#include <cmath>
#include <iterator>

#include "formats/canonical.h"
#include "formats/numbers.h"
#include "ops/matmul_data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Residual = MatmulCase::Residual;

constexpr double kF32Roundoff = 0x1p-24;

/// What `Math::fast` may add to the error of a sum.
double shortcut_tolerance(const Matmul::Problem& problem, const RowSize& x, const RowSize& w,
                          Device device) {
  if (device.is_host()) {
    // Each activation moves by up to 1/254 of its block's largest: seven deviations of the sum.
    return problem.has_token_scales() ? 0 : 4 * w.euclidean * x.largest / 254;
  }
  if (problem.operand() != DType::e4m3) {
    return 0;
  }
  const auto k = static_cast<double>(problem.weight.k);
  const double spread = x.euclidean * w.euclidean / std::sqrt(k);
  // Every 32 products, a sum of up to four deviations is cut to 13 bits.
  const double unpromoted = 4 * spread * 0x1p-13 * k / 32;
  // One rounding of each weight to e4m3.
  const double folded = problem.weight.has_group_scales() ? 4 * spread * 0x1p-4 : 0;
  return unpromoted + folded;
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
  const DType operand = problem.operand();
  const bool other_floats = is_float(weight.element) && weight.element != operand;
  if (is_float(operand) && (weight.has_group_scales() || other_floats)) {
    // One rounding of each weight: a hard bound up to K = 16, and nine deviations beyond.
    tolerance += 4 * x.euclidean * rounding_error(operand, w.euclidean / std::sqrt(k));
  }
  if (operand == DType::e4m3 && !device.is_host()) {
    // FP8 tensor cores keep about 13 bits below the largest addend, through 128 products.
    tolerance += spread * 0x1p-7;
  }
  if (problem.norm) {
    // The norm's last bit may carry the rare activation to the neighbouring value or code.
    const std::optional<Quantization>& activations = weight.scheme.activations;
    const DType code = activations ? activations->element : operand;
    const double step = code == DType::i8 ? x.largest / 127 : 2 * unit_roundoff(code) * x.largest;
    tolerance += step * w.largest;
  }
  return tolerance + (problem.math == Math::fast ? shortcut_tolerance(problem, x, w, device) : 0);
}

/// How far a token's sum may be from the exact one: a few roundings of the most that it can be, and
/// after a norm, the rare value that is carried to its neighbour.
double token_sum_tolerance(const Matmul::Problem& problem, const RowSize& x) {
  const double carried = problem.norm ? 4 * rounding_error(problem.input, x.largest) : 0;
  return 4 * kF32Roundoff * x.euclidean * std::sqrt(problem.weight.k) + carried;
}

class MatmulTrial : public Trial {
 public:
  explicit MatmulTrial(const MatmulCase& entry)
      : case_(entry),
        input_(entry),
        weights_(weights_for(entry)),
        residual_(Random(3).tensor(entry.problem.output,
                                   {entry.problem.rows.count, entry.problem.output_columns()})),
        row_sizes_(input_.sizes()) {
    for (const QuantizedWeight& weight : weights_) {
      std::ranges::copy(row_sizes(dequantize(weight)), std::back_inserter(channel_sizes_));
      if (entry.problem.has_token_zeros()) {
        const Tensor sums = canonical(weight).remainder.weight_sums.value();
        std::copy_n(static_cast<const std::int32_t*>(sums.data()), sums.elements(),
                    std::back_inserter(weight_sums_));
      }
    }
    if (entry.bias) {
      bias_ = Random(4).bells(std::ssize(channel_sizes_));
    }
    if (entry.problem.weight.has_channel_offsets) {
      // About the size of the channel's weights.
      offsets_ = Random(5).bells(std::ssize(channel_sizes_));
      for (std::size_t channel = 0; channel < offsets_.size(); ++channel) {
        offsets_[channel] *= static_cast<float>(channel_sizes_[channel].largest / 2);
      }
    }

    // Left in fp32, so that the kernel's is the only rounding to the output type.
    MatmulCase exact = entry;
    exact.problem.output = is_float(entry.problem.output) ? DType::f32 : DType::i32;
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
    if (case_.problem.output == DType::i32) {
      // The first names the place of a mistake, and the second sees beyond 24 bits.
      EXPECT_TRUE(all_equal(outputs[0], expected_[0]));
      EXPECT_TRUE(std::ranges::equal(bytes_in(outputs[0]), bytes_in(expected_[0])));
      return;
    }
    const auto tolerance = [&](const Element& element) {
      if (!input_.rows().is_used(element.row)) {
        return 0.0;
      }
      const double before_rounding = epilogue_tolerance(element, device);
      return before_rounding +
             rounding_error(case_.problem.output, std::abs(element.value) + before_rounding);
    };
    EXPECT_TRUE(all_near(outputs[0], expected_[0], tolerance));
  }

 private:
  /// Rows outside the experts' ranges must stay as they are, and NaN would hide a NaN written
  /// there.
  [[nodiscard]] Placed fresh_output(Rig& rig, const MatmulCase& entry) const {
    const Matmul::Problem& problem = entry.problem;
    const Shape shape = {problem.rows.count, problem.output_columns()};
    if (problem.rows.experts == 0) {
      return rig.output(problem.output, shape, entry.output);
    }
    return rig.output(convert(Random(6).tensor(case_.problem.output, shape), problem.output),
                      entry.output);
  }

  [[nodiscard]] Tensor run_case(Rig& rig, const MatmulCase& entry) const {
    const Matmul::Problem& problem = entry.problem;
    const Tensor residual = convert(residual_, problem.output);
    const Placed output = entry.residual == Residual::in_place ? rig.output(residual, entry.output)
                                                               : fresh_output(rig, entry);
    Matmul::Operands operands = {.input = {},
                                 .weight_sums = rig.input(weight_sums_),
                                 .channel_offsets = rig.input(offsets_),
                                 .weight = rig.input(weights_),
                                 .bias = rig.input(bias_),
                                 .output = output.matrix,
                                 .expert_bytes = rig.expert_bytes(problem.weight)};
    input_.place(rig, operands);
    if (entry.residual == Residual::in_place) {
      operands.residual = output.matrix;
    } else if (entry.residual == Residual::apart) {
      operands.residual = rig.input(residual, Spacing::padded);
    }
    rig.run<Matmul>(problem, operands);
    return Rig::read(output);
  }

  [[nodiscard]] double epilogue_tolerance(const Element& element, Device device) const {
    constexpr double kSteepestSlope = 1.13;  // GELU's
    const Matmul::Problem& problem = case_.problem;
    const auto of_channel = [&](std::int64_t index) {
      const std::int64_t channel = input_.rows().expert(element.row) * problem.weight.n + index;
      const double bias = bias_.empty() ? 0 : std::abs(bias_[channel]);
      const double offset = offsets_.empty() ? 0 : std::abs(offsets_[channel]);
      const RowSize& x = row_sizes_[element.row];
      return sum_tolerance(problem, x, channel_sizes_[channel], device) +
             offset * token_sum_tolerance(problem, x) + 16 * kF32Roundoff * bias;
    };
    const double residual = case_.residual == Residual::none ? 0 : Random::kBellLimit;
    const double arithmetic = 16 * kF32Roundoff * (std::abs(element.value) + residual);
    if (!problem.epilogue.gated) {
      return kSteepestSlope * of_channel(element.column) + arithmetic;
    }
    const float* pair = &ungated_[element.row * problem.weight.n + 2 * element.column];
    const double gate_error = kSteepestSlope * of_channel(2 * element.column);
    const double up_error = of_channel(2 * element.column + 1);
    const double up = std::abs(pair[1]) + (problem.epilogue.clamped_gate ? 1.0 : 0.0);
    return gate_error * (up + up_error) + up_error * std::abs(pair[0]) + arithmetic;
  }

  const MatmulCase& case_;
  MatmulInput input_;
  std::vector<QuantizedWeight> weights_;
  Tensor residual_;
  std::vector<float> bias_;
  std::vector<float> offsets_;
  std::vector<std::int32_t> weight_sums_;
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
