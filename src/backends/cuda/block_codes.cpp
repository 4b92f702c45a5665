#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/prologue.h"

namespace narrowgauge::cuda {
namespace {

/// Whether each thread's run of elements lies under one scale.
bool chunks_share_scales(const BlockView& view) {
  if (!view.shares_scales() && view.inner > 1) {
    return false;
  }
  return view.blocks() == 1 || view.block_size() * view.inner % device::kBlockKernelChunk == 0;
}

Program program_of(std::string_view kernel, const BlockView& view, Scaling scaling) {
  Program program = {"block_codes.cuh", kernel, scaling_constants(view.quantization, scaling)};
  program.constants.insert(program.constants.end(),
                           {{"Value", view.values},
                            layout_constant(view.scale_layout),
                            flag("kSharesScales", view.shares_scales()),
                            flag("kChunksShareScales", chunks_share_scales(view))});
  return program;
}

device::BlockParams params_of(const BlockView& view, const Matrix& values, const Matrix& codes) {
  device::BlockParams params = {};
  params.values = device_bytes(values.data);
  params.value_row_bytes = values.row_bytes;
  params.codes = device_bytes(codes.data);
  params.code_row_bytes = codes.row_bytes;
  params.outer = view.outer;
  params.axis = view.axis;
  params.inner = view.inner;
  params.block_size = std::min(view.block_size(), view.axis);
  params.scales.rows = view.shares_scales() ? 1 : view.outer;
  params.scales.columns = view.blocks() * (view.shares_scales() ? 1 : view.inner);
  return params;
}

LaunchShape shape_of(std::int64_t threads) {
  return {.grid = {ceil_div(threads, device::kBlockKernelThreads)}};
}

std::int64_t chunks_of(const BlockView& view) {
  return view.outer * ceil_div(view.axis * view.inner, device::kBlockKernelChunk);
}

std::int64_t block_pairs_of(const BlockView& view) {
  return view.outer *
         (view.inner == 1 ? ceil_div(view.blocks(), 2) : view.blocks() * ceil_div(view.inner, 2));
}

/// A warp reads neighbouring elements: of different blocks if they are wide enough side by side.
int lanes_of(const BlockView& view) {
  constexpr std::int64_t kPairsPerLane = 4;
  const std::int64_t lanes =
      std::min(view.block_size() / kPairsPerLane, kWarpLanes / ceil_div(view.inner, 2));
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max<std::int64_t>(lanes, 1))));
}

class QuantizeKernel final : public Kernel<BlockQuantize> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.blocks"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const BlockView& view = problem.view;
    device::BlockParams params = params_of(view, operands.values, operands.codes);
    params.scales.data = operands.scales;
    params.outer_scales = operands.outer_scale;
    params.scaling = scaling_params(view.quantization, operands.given, problem.power_of_two_scales);
    params.lanes = lanes_of(view);
    const std::int64_t threads =
        view.shares_scales() ? chunks_of(view) : block_pairs_of(view) * params.lanes;
    launch(program(problem), shape_of(threads), &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    return program_of(problem.view.shares_scales() ? "QuantizeShared" : "QuantizeBlocks",
                      problem.view, problem.scaling);
  }
};

class DequantizeKernel final : public Kernel<BlockDequantize> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.blocks"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& view,
                                              const Hardware& /*hardware*/) const override {
    return {program(view)};
  }

  void run(const Problem& view, const Operands& operands,
           const Execution& execution) const override {
    const std::optional<Block>& outer_block = view.quantization.outer_block;
    device::BlockParams params = params_of(view, operands.values, operands.codes);
    // Both directions share the parameters; this one only reads the scales.
    params.scales.data = const_cast<void*>(operands.scales);
    params.outer_scales = const_cast<float*>(operands.outer_scales);
    params.outer_scale_stride = outer_block && outer_block->rows == 1 ? 1 : 0;
    params.zeros = operands.zeros;
    launch(program(view), shape_of(chunks_of(view)), &params, execution);
  }

 private:
  static Program program(const BlockView& view) {
    return program_of("Dequantize", view, Scaling::computed);
  }
};

}  // namespace

KernelList<BlockQuantize> block_quantize_kernels() {
  static const QuantizeKernel kKernel;
  static const std::array<const Kernel<BlockQuantize>*, 1> kKernels = {&kKernel};
  return kKernels;
}

KernelList<BlockDequantize> block_dequantize_kernels() {
  static const DequantizeKernel kKernel;
  static const std::array<const Kernel<BlockDequantize>*, 1> kKernels = {&kKernel};
  return kKernels;
}

}  // namespace narrowgauge::cuda
