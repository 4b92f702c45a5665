#include "backends/cuda/matmul/common.h"

#include <algorithm>
#include <array>

#include "backends/cuda/kernel_lists.h"

namespace narrowgauge::cuda {
namespace {

/// Input that arrives quantized is only copied.
Prologue::Problem prologue_of(const Matmul::Problem& problem) {
  if (problem.input_quantized()) {
    const Rows rows = {.count = problem.rows.count, .gathered = problem.rows.gathered};
    return {.rows = rows, .columns = problem.weight.k, .input = problem.input};
  }
  return problem.prologue();
}

bool has_aligned_pairs(const Matrix& matrix, DType type) {
  const std::int64_t pair_bytes = bytes_of(type, 2);
  return reinterpret_cast<std::intptr_t>(matrix.data) % pair_bytes == 0 &&
         matrix.row_bytes % pair_bytes == 0;
}

}  // namespace

std::vector<Program::Constant> matmul_constants(const Matmul::Problem& problem,
                                                std::initializer_list<Program::Constant> own) {
  const PackedGeometry geometry(problem.weight);
  const bool loads_token_terms = problem.input_quantized();
  const bool has_token_groups = problem.token_group_columns() != 0;
  const std::initializer_list<Program::Constant> common = {
      {"Code", problem.weight.element},
      {"kCodeBits", geometry.tile.code_bits},
      {"kCodeOrder", static_cast<int>(geometry.tile.order)},
      {"kGroupColumns", geometry.tile.group_columns},
      type_or_absent("Scale", geometry.scale_type),
      type_or_absent("Zero", geometry.zero_type),
      {"kTokenScales", loads_token_terms && !has_token_groups ? 1 : 0},
      {"kTokenZeros", loads_token_terms && problem.has_token_zeros() ? 1 : 0},
      {"kChannelOffsets", problem.weight.has_channel_offsets ? 1 : 0},
      {"kTokenGroups", has_token_groups ? 1 : 0},
      {"Activation", activation_tag(problem.epilogue.activation)},
      {"kGated", problem.epilogue.gated ? 1 : 0},
      {"kClampedGating", problem.epilogue.clamped_gate ? 1 : 0},
      {"kCapped", problem.epilogue.softcap ? 1 : 0},
      {"Output", problem.output},
      {"kExperts", problem.rows.experts != 0 ? 1 : 0},
      {"kGathers", problem.product_gathers() ? 1 : 0},
  };
  std::vector<Program::Constant> constants = prologue_constants(prologue_of(problem));
  constants.reserve(constants.size() + common.size() + own.size());
  constants.insert(constants.end(), common);
  constants.insert(constants.end(), own);
  return constants;
}

device::MatmulParams matmul_params(const Matmul::Problem& problem,
                                   const Matmul::Operands& operands) {
  const PackedGeometry geometry(problem.weight);
  const ClampedGate gate = problem.epilogue.clamped_gate.value_or(ClampedGate{});
  device::InputParams input = input_params(prologue_of(problem), operands.input);
  input.gather = problem.rows.gathered ? operands.input.gather : nullptr;
  const device::WeightParams weight = {
      .tiles = device_bytes(operands.weight),
      .panels = static_cast<int>(geometry.panels),
      .blocks = static_cast<int>(geometry.blocks),
  };
  const device::EpilogueParams epilogue = {
      .channel_scales =
          reinterpret_cast<const float*>(operands.weight + geometry.channel_scales_offset()),
      .sum_factor = 1,
      .gather = input.gather,
      .token_scales = operands.input_scales.scales,
      .token_zeros = operands.input_scales.zeros,
      .token_stride = operands.input_scales.token_stride,
      .token_sums = operands.input_scales.sums,
      .weight_sums = operands.weight_sums,
      .channel_offsets = operands.channel_offsets,
      .bias = operands.bias,
      .residual = device_bytes(operands.residual.data),
      .residual_row_bytes = operands.residual.row_bytes,
      .output = device_bytes(operands.output.data),
      .output_row_bytes = operands.output.row_bytes,
      .tokens = static_cast<int>(problem.rows.count),
      .channels = static_cast<int>(problem.weight.n),
      .aligned_pairs = has_aligned_pairs(operands.output, problem.output) &&
                       has_aligned_pairs(operands.residual, problem.output),
      .softcap = problem.epilogue.softcap.value_or(1),
      .inverse_softcap = 1 / problem.epilogue.softcap.value_or(1),
      .gate_limit = gate.limit,
      .gate_alpha = gate.alpha,
  };
  const device::ExpertParams experts = {
      .starts = operands.ranges.starts,
      .ends = operands.ranges.ends,
      .count = static_cast<int>(problem.rows.experts),
      .weight_bytes = operands.expert_bytes,
  };
  return {input, weight, epilogue, experts};
}

Refusal size_refusal(const Matmul::Problem& problem) {
  const std::int64_t input_row_bytes = bytes_of(problem.input, problem.weight.k);
  const std::int64_t rows = std::max(problem.rows.count, problem.rows.sources);
  if (rows > kMaxExtent || problem.weight.n > kMaxExtent || input_row_bytes > kMaxExtent) {
    return "more than 2^30 rows, channels or bytes in a row";
  }
  return std::nullopt;
}

Refusal tensor_core_refusal(const Matmul::Problem& problem) {
  if (problem.operand() == DType::f32) {
    return "tensor cores would round fp32 activations";
  }
  if (!problem.weight.scheme.weights && problem.weight.element != problem.operand()) {
    return "the weight is of another float type than the input";
  }
  return size_refusal(problem);
}

KernelList<Matmul> matmul_kernels() {
  static const std::array kKernels = {&few_rows_kernel(), &wgmma_kernel(), &mma_kernel(),
                                      &fma_kernel()};
  return kKernels;
}

}  // namespace narrowgauge::cuda
