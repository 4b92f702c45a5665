#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A stretch of the depth. All threads widen both factors into scratch, the left in blocks of rows
/// and the right in strips, and then share out the blocks of sums.
class ProductLayer {
 public:
  static constexpr std::int64_t kDepth = 256;

  [[nodiscard]] static std::int64_t scratch_floats(const AddProducts::Problem& problem) {
    return kDepth * (round_up(problem.rows, kRows) + round_up(problem.columns, kColumns));
  }

  ProductLayer(const AddProducts::Problem& problem, const AddProducts::Operands& operands,
               std::int64_t first_step, float* scratch)
      : problem_(problem),
        operands_(operands),
        first_step_(first_step),
        steps_(std::min(kDepth, problem.depth - first_step)),
        left_(scratch),
        right_(scratch + steps_ * round_up(problem.rows, kRows)) {}

  void run(int threads) const {
    const std::int64_t row_blocks = ceil_div(problem_.rows, kRows);
    const std::int64_t column_blocks = ceil_div(problem_.columns, kColumns);
    parallel_for(threads, column_blocks + row_blocks, [&](std::int64_t block, int /*thread*/) {
      if (block < column_blocks) {
        pack_right(block * kColumns);
      } else {
        pack_left((block - column_blocks) * kRows);
      }
    });
    parallel_for(threads, row_blocks * column_blocks, [&](std::int64_t block, int /*thread*/) {
      multiply_block(block % row_blocks * kRows, block / row_blocks * kColumns);
    });
  }

 private:
  static constexpr std::int64_t kRows = 96;
  static constexpr std::int64_t kColumns = 256;

  void pack_left(std::int64_t first_row) const {
    const std::int64_t rows = std::min(kRows, problem_.rows - first_row);
    for (std::int64_t step = 0; step < steps_; ++step) {
      const Numbers source(operands_.left.row(first_step_ + step), problem_.dtype, problem_.rows);
      widen(source.slice(first_row, rows), left_ + first_row * steps_ + step * kRows, kRows);
    }
  }

  void pack_right(std::int64_t first_column) const {
    const std::int64_t end = std::min(first_column + kColumns, problem_.columns);
    for (std::int64_t step = 0; step < steps_; ++step) {
      const Numbers source(operands_.right.row(first_step_ + step), problem_.dtype, end);
      for (std::int64_t column = first_column; column < end; column += kStripLanes) {
        widen(source.slice(column, end - column), right_ + column * steps_ + step * kStripLanes,
              kStripLanes);
      }
    }
  }

  void multiply_block(std::int64_t first_row, std::int64_t first_column) const {
    const std::int64_t end = std::min(first_column + kColumns, problem_.columns);
    for (std::int64_t column = first_column; column < end; column += kStripLanes) {
      const std::int64_t end_row =
          problem_.upper ? std::min(problem_.rows, column + kStripLanes) : problem_.rows;
      const StripProduct<float> product = {.rows = std::min(kRows, end_row - first_row),
                                           .steps = steps_,
                                           .left = left_ + first_row * steps_,
                                           .left_row_stride = 1,
                                           .left_step_stride = kRows,
                                           .right = right_ + column * steps_};
      for (std::int64_t row = 0; row < product.rows; ++row) {
        prefetch(operands_.sums.row<float>(first_row + row) + column, 0, sizeof(Strip<float>));
      }
      alignas(kCacheLine) std::array<std::array<float, kStripLanes>, kRows> products;
      multiply(product, [&](std::int64_t row, const Strip<float>& strip) {
        store_strip(strip, products[row].data());
      });
      for (std::int64_t row = 0; row < product.rows; ++row) {
        add_strip(products[row].data(), first_row + row, column);
      }
    }
  }

  HWY_INLINE void add_strip(const float* products, std::int64_t row, std::int64_t column) const {
    const float sign = problem_.subtract ? -1 : 1;
    float* const sums = operands_.sums.row<float>(row) + column;
    const std::int64_t begin = problem_.upper ? std::max<std::int64_t>(row - column, 0) : 0;
    const std::int64_t end = std::min(kStripLanes, problem_.columns - column);
    if (end - begin == kStripLanes) {
      add_to(sums, times(load_strip(products), splat_strip(sign)));
      return;
    }
    for (std::int64_t lane = begin; lane < end; ++lane) {
      sums[lane] += sign * products[lane];
    }
  }

  const AddProducts::Problem& problem_;
  const AddProducts::Operands& operands_;
  std::int64_t first_step_;
  std::int64_t steps_;
  float* left_;
  float* right_;
};

class PackedProducts final : public Kernel<AddProducts> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.packed"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& /*hardware*/) const override {
    return bytes_of(DType::f32, ProductLayer::scratch_floats(problem));
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    auto* const scratch = reinterpret_cast<float*>(execution.scratch);
    for (std::int64_t step = 0; step < problem.depth; step += ProductLayer::kDepth) {
      ProductLayer(problem, operands, step, scratch).run(execution.hardware.processors);
    }
  }
};

}  // namespace

const Kernel<AddProducts>& add_products() {
  static const PackedProducts kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
