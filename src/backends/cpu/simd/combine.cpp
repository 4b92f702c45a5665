#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/spans.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A thread sums a piece of a token's row at a time, which stays in the L1 cache.
class SummedPieces final : public Kernel<Combine> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.combine"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const Batches tokens(execution.hardware.processors, problem.tokens,
                         std::max<std::int64_t>(problem.slots, 1) * problem.columns);
    tokens.run([&](std::int64_t token, std::int64_t /*slot*/) {
      for (std::int64_t column = 0; column < problem.columns; column += kPieceColumns) {
        sum_piece(problem, operands, token, column);
      }
    });
  }

 private:
  static constexpr std::int64_t kPieceColumns = 2048;

  static void add(std::span<float> sums, const Numbers<const std::byte> values, float weight) {
    update_each(sums, [=](Floats sum, std::int64_t column) {
      return hn::MulAdd(values.load(column), splat(weight), sum);
    });
  }

  static float shared_weight(const Matrix& logits, std::int64_t token) {
    return logits.data != nullptr ? hn::GetLane(sigmoid(splat(*logits.row<float>(token)))) : 1;
  }

  static void sum_piece(const Problem& problem, const Operands& operands, std::int64_t token,
                        std::int64_t first_column) {
    std::array<float, kPieceColumns + kSpanSlack> buffer;
    const std::span<float> sums(buffer.data(),
                                std::min(kPieceColumns, problem.columns - first_column));
    const auto piece = [&](const std::byte* row, DType type) {
      return Numbers(row, type, problem.columns).slice(first_column, std::ssize(sums));
    };

    std::fill_n(buffer.begin(), sums.size() + kSpanSlack, 0.0F);
    for (std::int64_t slot = token * problem.slots; slot < (token + 1) * problem.slots; ++slot) {
      if (const std::int32_t row = operands.slot_rows[slot]; row >= 0) {
        add(sums, piece(operands.rows.row(row), problem.input), operands.weights[slot]);
      }
    }
    if (operands.shared.data != nullptr) {
      add(sums, piece(operands.shared.row(token), problem.input),
          shared_weight(operands.shared_logits, token));
    }
    if (operands.residual.data != nullptr) {
      add(sums, piece(operands.residual.row(token), problem.output), 1);
    }
    write_floats(sums, problem.output,
                 operands.output.row(token) + bytes_of(problem.output, first_column));
  }
};

}  // namespace

const Kernel<Combine>& combine() {
  static const SummedPieces kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
