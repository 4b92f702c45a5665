#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "ops/row_scaling.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A row as it is after the norm, if there is one. It is computed again for each pass over it,
/// which costs no more than keeping it.
class NormedRow {
 public:
  NormedRow(const Prologue::Problem& problem, const Input& input, std::int64_t row)
      : values_(input.values.row(problem.rows.gathered ? input.gather[row] : row), problem.input,
                problem.columns),
        type_(problem.input) {
    if (!problem.norm) {
      return;
    }
    weight_ = static_cast<const float*>(input.norm_weight);
    bias_ = static_cast<const float*>(input.norm_bias);
    if (problem.norm->kind == Norm::Kind::layer) {
      mean_ = mean_power<1>();
    }
    inverse_deviation_ = 1 / std::sqrt(mean_power<2>() + problem.norm->epsilon);
  }

  [[nodiscard]] HWY_INLINE Floats load(std::int64_t column) const {
    Floats values = values_.load(column);
    if (weight_ == nullptr) {
      return values;
    }
    values = (values - splat(mean_)) * splat(inverse_deviation_);
    values *= floats(weight_, values_.size()).load(column);
    if (bias_ != nullptr) {
      values += floats(bias_, values_.size()).load(column);
    }
    return round_as(type_, values);
  }

  /// At least `floor`, and NaN if any value is.
  [[nodiscard]] float largest_magnitude(float floor) const {
    Ints largest = magnitude_bits(splat(floor));
    for (std::int64_t column = 0; column < values_.size(); column += kLanes) {
      largest = hn::Max(largest, magnitude_bits(load(column)));
    }
    return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
  }

 private:
  /// The mean of (x - mean_)^kPower.
  template <int kPower>
  [[nodiscard]] float mean_power() const {
    Floats sums = splat(0.0F);
    for (std::int64_t column = 0; column < values_.size(); column += kLanes) {
      const Floats x = first_lanes(values_.size() - column, values_.load(column) - splat(mean_), 0);
      sums += kPower == 2 ? x * x : x;
    }
    return sum_of(sums) / static_cast<float>(values_.size());
  }

  Numbers<const std::byte> values_;
  DType type_;
  const float* weight_ = nullptr;
  const float* bias_ = nullptr;
  float mean_ = 0;
  float inverse_deviation_ = 1;
};

class RowPrologue final : public Kernel<Prologue> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.rows"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.rows.count,
                    [&](std::int64_t row) { run_row(problem, operands, row); });
  }

 private:
  static void run_row(const Problem& problem, const Operands& operands, std::int64_t row) {
    const NormedRow values(problem, operands.input, row);
    RowScaling scaling;
    if (problem.quantization) {
      const float largest = values.largest_magnitude(RowScaling::floor(problem.input));
      scaling = RowScaling::of(largest, problem.output());
      static_cast<float*>(operands.scales)[row] = scaling.scale;
    }
    const Numbers output(operands.output.row(row), problem.output(), problem.columns);
    for (std::int64_t column = 0; column < output.size(); column += kLanes) {
      output.store(column, values.load(column) * splat(scaling.multiplier));
    }
  }
};

}  // namespace

const Kernel<Prologue>& prologue() {
  static const RowPrologue kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
