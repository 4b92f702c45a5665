#include "backends/cpu/factor_rows.h"

#include <Eigen/Cholesky>
#include <algorithm>

#include "backends/cpu/parallel.h"

namespace narrowgauge::cpu {
namespace {

constexpr int kMaxRows = FactorRows::kMaxRows;
constexpr int kBandColumns = 256;

/// On the stack, so that no task can fail to get memory.
template <int kMaxColumns>
using Rows =
    Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor, kMaxRows, kMaxColumns>;
using Cholesky = Eigen::LLT<Rows<kMaxRows>, Eigen::Upper>;

Eigen::Map<Eigen::RowVectorXf> run_of(const Matrix& matrix, std::int64_t row, std::int64_t first,
                                      std::int64_t count) {
  return {matrix.row<float>(row) + first, count};
}

/// Eigen factorises the diagonal block as UᵀU, where U = √D Lᵀ. Bands of the other columns are then
/// solved against it in parallel.
class SolvedBands final : public Kernel<FactorRows> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.eigen"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const Cholesky cholesky(diagonal_block(problem, operands.matrix));
    if (cholesky.info() != Eigen::Success) {
      std::fill_n(operands.pivots, problem.rows, 0.0F);
      return;
    }
    write_diagonal_block(cholesky.matrixLLT(), operands);
    const std::int64_t bands = ceil_div(problem.size - problem.rows, kBandColumns);
    parallel_stream(execution.hardware.processors, bands, [&](std::int64_t band) {
      const std::int64_t first = problem.rows + band * kBandColumns;
      const std::int64_t count = std::min<std::int64_t>(kBandColumns, problem.size - first);
      solve_band(cholesky, operands.matrix, first, count);
    });
  }

 private:
  static Rows<kMaxRows> diagonal_block(const Problem& problem, const Matrix& matrix) {
    Rows<kMaxRows> block = Rows<kMaxRows>::Zero(problem.rows, problem.rows);
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      block.row(row).tail(problem.rows - row) = run_of(matrix, row, row, problem.rows - row);
    }
    return block;
  }

  static void write_diagonal_block(const Rows<kMaxRows>& upper, const Operands& operands) {
    for (std::int64_t row = 0; row < upper.rows(); ++row) {
      operands.pivots[row] = upper(row, row) * upper(row, row);
      run_of(operands.matrix, row, 0, row) =
          upper.col(row).head(row).cwiseQuotient(upper.diagonal().head(row));
    }
  }

  static void solve_band(const Cholesky& cholesky, const Matrix& matrix, std::int64_t first,
                         std::int64_t count) {
    const std::int64_t rows = cholesky.rows();
    Rows<kBandColumns> band(rows, count);
    for (std::int64_t row = 0; row < rows; ++row) {
      band.row(row) = run_of(matrix, row, first, count);
    }
    cholesky.matrixL().solveInPlace(band);
    for (std::int64_t row = 0; row < rows; ++row) {
      run_of(matrix, row, first, count) = band.row(row);
    }
    for (std::int64_t column = 0; column < count; ++column) {
      run_of(matrix, first + column, 0, rows) =
          band.col(column).cwiseQuotient(cholesky.matrixLLT().diagonal());
    }
  }
};

}  // namespace

const Kernel<FactorRows>& factor_rows() {
  static const SolvedBands kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu
