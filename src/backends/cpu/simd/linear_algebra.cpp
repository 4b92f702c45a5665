#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A thread takes a vector of columns down a band of rows, which stays in its cache for the next.
class ColumnVectors final : public Kernel<MeasureColumns> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.columns"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const std::int64_t tasks = ceil_div(problem.columns, kTaskColumns);
    parallel_stream(execution.hardware.processors, tasks, [&](std::int64_t task) {
      const std::int64_t end = std::min((task + 1) * kTaskColumns, problem.columns);
      for (std::int64_t row = 0; row < problem.rows; row += kBandRows) {
        for (std::int64_t column = task * kTaskColumns; column < end; column += kLanes) {
          measure_band(problem, operands, row, column);
        }
      }
    });
  }

 private:
  static constexpr std::int64_t kTaskColumns = 128;
  static constexpr std::int64_t kBandRows = 64;

  static void measure_band(const Problem& problem, const Operands& operands, std::int64_t first_row,
                           std::int64_t column) {
    const auto magnitudes =
        row_of(operands.measures, MeasureColumns::kSumOfMagnitudes, problem.columns);
    const auto squares = row_of(operands.measures, MeasureColumns::kSumOfSquares, problem.columns);
    const auto least = row_of(operands.measures, MeasureColumns::kLeast, problem.columns);
    const auto greatest = row_of(operands.measures, MeasureColumns::kGreatest, problem.columns);

    Floats magnitude = splat(0.0F);
    Floats square = splat(0.0F);
    Floats low = least.load(column);
    Floats high = greatest.load(column);
    for (std::int64_t row = first_row; row < std::min(first_row + kBandRows, problem.rows); ++row) {
      const Floats x =
          Numbers(operands.input.row(row), problem.dtype, problem.columns).load(column);
      magnitude += hn::Abs(x);
      square = hn::MulAdd(x, x, square);
      low = hn::Min(low, x);
      high = hn::Max(high, x);
    }
    magnitudes.store(column, magnitudes.load(column) + magnitude);
    squares.store(column, squares.load(column) + square);
    least.store(column, low);
    greatest.store(column, high);
  }
};

/// Bound by its scattered reads, which vectors would not speed up.
class ScatteredReads final : public Kernel<GatherSymmetric> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.rows"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.size, [&](std::int64_t row) {
      const std::int64_t first = row - row % problem.width;
      const std::int64_t count = std::min(problem.width, problem.size - first);
      const std::int32_t a = operands.order[row];
      auto* const output = operands.output.row<float>(row);
      for (std::int64_t column = 0; column < count; ++column) {
        const std::int32_t b = operands.order[first + column];
        const float element = operands.upper.row<float>(std::min(a, b))[std::max(a, b)];
        output[column] = element * (operands.factors[a] * operands.factors[b]);
      }
      std::fill(output + count, output + problem.width, 0.0F);
      output[row - first] += problem.damping;
    });
  }
};

}  // namespace

const Kernel<MeasureColumns>& measure_columns() {
  static const ColumnVectors kernel;
  return kernel;
}

const Kernel<GatherSymmetric>& gather_symmetric() {
  static const ScatteredReads kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
