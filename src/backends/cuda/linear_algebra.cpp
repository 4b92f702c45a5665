#include <algorithm>
#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/linear_algebra_params.h"
#include "backends/cuda/single_launch.h"

namespace narrowgauge::cuda {
namespace {

class ColumnPerLane final : public SingleLaunch<MeasureColumns> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.columns"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::MeasureColumnsParams params = {
        .input = strided_rows(operands.input),
        .magnitudes = operands.measures.row<float>(MeasureColumns::kSumOfMagnitudes),
        .squares = operands.measures.row<float>(MeasureColumns::kSumOfSquares),
        .least = operands.measures.row<float>(MeasureColumns::kLeast),
        .greatest = operands.measures.row<float>(MeasureColumns::kGreatest),
        .rows = problem.rows,
        .columns = static_cast<int>(problem.columns),
    };
    const Grid grid = {.x = ceil_div(problem.columns, params.kBlockColumns)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& problem) const override {
    return {.header = "linear_algebra.cuh",
            .kernel = "MeasureColumns",
            .constants = {{"T", problem.dtype}}};
  }
};

class ProductTiles final : public SingleLaunch<AddProducts> {
 public:
  enum class Unit : std::uint8_t { tensor_cores, fma };

  explicit ProductTiles(Unit unit) : unit_(unit) {}

  [[nodiscard]] std::string_view name() const override {
    return unit_ == Unit::fma ? "cuda.fma" : "cuda.mma";
  }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (unit_ == Unit::tensor_cores && problem.dtype == DType::f32) {
      return "takes only 16-bit factors";
    }
    return std::nullopt;
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::AddProductsParams params = {
        .left = strided_rows(operands.left),
        .right = strided_rows(operands.right),
        .sums = strided_rows(operands.sums),
        .depth = problem.depth,
        .rows = static_cast<int>(problem.rows),
        .columns = static_cast<int>(problem.columns),
        .sign = problem.subtract ? -1.0F : 1.0F,
        .upper = problem.upper,
    };
    const Grid grid = {.x = ceil_div(problem.columns, params.kTile),
                       .y = ceil_div(problem.rows, params.kTile)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& problem) const override {
    return {.header = "add_products.cuh",
            .kernel = unit_ == Unit::fma ? "AddProductsFma" : "AddProductsMma",
            .constants = {{"T", problem.dtype}}};
  }

  Unit unit_;
};

class BlockPerRow final : public SingleLaunch<GatherSymmetric> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.rows"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::GatherSymmetricParams params = {
        .upper = strided_rows(operands.upper),
        .order = operands.order,
        .factors = operands.factors,
        .output = strided_rows(operands.output),
        .size = static_cast<int>(problem.size),
        .width = static_cast<int>(problem.width),
        .damping = problem.damping,
    };
    launch(program(problem), {.grid = {.x = problem.size}}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& /*problem*/) const override {
    return {.header = "linear_algebra.cuh", .kernel = "GatherSymmetric", .constants = {}};
  }
};

class WarpElimination final : public SingleLaunch<FactorRows> {
 public:
  static_assert(FactorRows::kMaxRows == 32, "the diagonal block is as wide as a warp");

  [[nodiscard]] std::string_view name() const override { return "cuda.columns"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::FactorRowsParams params = {
        .matrix = strided_rows(operands.matrix),
        .pivots = operands.pivots,
        .rows = static_cast<int>(problem.rows),
        .size = static_cast<int>(problem.size),
    };
    const std::int64_t blocks = ceil_div(problem.size - problem.rows, params.kBlockColumns);
    const Grid grid = {.x = std::max<std::int64_t>(blocks, 1)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& /*problem*/) const override {
    return {.header = "linear_algebra.cuh", .kernel = "FactorRows", .constants = {}};
  }
};

}  // namespace

KernelList<MeasureColumns> measure_columns_kernels() {
  static const ColumnPerLane kColumnPerLane;
  static const std::array<const Kernel<MeasureColumns>*, 1> kKernels = {&kColumnPerLane};
  return kKernels;
}

KernelList<AddProducts> add_products_kernels() {
  static const ProductTiles kMma(ProductTiles::Unit::tensor_cores);
  static const ProductTiles kFma(ProductTiles::Unit::fma);
  static const std::array<const Kernel<AddProducts>*, 2> kKernels = {&kMma, &kFma};
  return kKernels;
}

KernelList<GatherSymmetric> gather_symmetric_kernels() {
  static const BlockPerRow kBlockPerRow;
  static const std::array<const Kernel<GatherSymmetric>*, 1> kKernels = {&kBlockPerRow};
  return kKernels;
}

KernelList<FactorRows> factor_rows_kernels() {
  static const WarpElimination kWarpElimination;
  static const std::array<const Kernel<FactorRows>*, 1> kKernels = {&kWarpElimination};
  return kKernels;
}

}  // namespace narrowgauge::cuda
