#include "backends/cuda/prologue.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

std::string_view norm_tag(const std::optional<Norm>& norm) {
  if (!norm) {
    return "NoNorm";
  }
  if (norm->kind == Norm::Kind::rms) {
    return "RmsNorm";
  }
  return norm->one_pass ? "OnePassLayerNorm" : "LayerNorm";
}

constexpr std::int64_t kChunkBytes = 16;

std::int64_t working_row_bytes(const Prologue::Problem& problem) {
  return round_up(bytes_of(problem.input, problem.columns), kChunkBytes);
}

bool needs_whole_rows(const Prologue::Problem& problem) {
  const bool has_row_scale =
      problem.quantization && (problem.block_columns() == 0 || problem.quantization->outer_block) &&
      (problem.scaling == Scaling::computed || problem.scaling == Scaling::bounded);
  return problem.norm || problem.sums || has_row_scale;
}

/// How thread blocks hold the rows.
struct RowsPlan {
  enum class Place : std::uint8_t { registers, shared_memory, scratch };

  Place place = Place::registers;
  /// Whether every row is aligned and ends with a whole chunk.
  bool regular = false;
  int warps = 16;
  /// For each thread, in registers.
  int chunks = 0;
  /// The blocks that share a row.
  std::int64_t segments = 1;
};

bool is_aligned(const Prologue::Operands& operands) {
  return operands.input.values.is_aligned() && operands.input.residual.is_aligned() &&
         operands.output.is_aligned() && operands.residual_sum.is_aligned();
}

RowsPlan plan_rows(const Prologue::Problem& problem, const Hardware& hardware, bool aligned) {
  constexpr std::int64_t kMaxWarps = 16;
  constexpr std::int64_t kSegmentWarps = 4;
  constexpr std::int64_t kMaxChunks = 4;
  const std::int64_t row_bytes = working_row_bytes(problem);
  const bool regular = aligned && row_bytes == bytes_of(problem.input, problem.columns) &&
                       !problem.column_map.strided && !problem.column_map.reordered_from;
  const std::int64_t warp_chunks =
      std::max<std::int64_t>(1, ceil_div(row_bytes, kWarpLanes * kChunkBytes));
  const bool whole_rows = needs_whole_rows(problem);
  // Moving elements one by one takes the registers that more chunks would need.
  if (whole_rows && warp_chunks > kMaxWarps * (regular ? kMaxChunks : 1)) {
    const bool fits = row_bytes <= shared_budget(hardware);
    return {.place = fits ? RowsPlan::Place::shared_memory : RowsPlan::Place::scratch};
  }

  // Many threads finish a row soonest. Once rows fill the chip, fewer keep more bytes in flight.
  const bool few_rows = problem.rows.count <= std::int64_t{2} * hardware.processors;
  const std::int64_t loads_per_chunk = problem.residual || problem.gate ? 2 : 1;
  const std::int64_t wanted_chunks = few_rows || !regular ? 1 : kMaxChunks / loads_per_chunk;
  const auto wanted_warps = static_cast<std::int64_t>(
      std::bit_ceil(static_cast<std::uint64_t>(ceil_div(warp_chunks, wanted_chunks))));
  const std::int64_t warps = std::min(wanted_warps, whole_rows ? kMaxWarps : kSegmentWarps);
  const std::int64_t chunks =
      std::min(ceil_div(warp_chunks, warps), whole_rows ? kMaxChunks : wanted_chunks);
  return {.regular = regular,
          .warps = static_cast<int>(warps),
          .chunks = static_cast<int>(chunks),
          .segments = ceil_div(warp_chunks, warps * chunks)};
}

Program program_of(const Prologue::Problem& problem, const RowsPlan& plan) {
  Program program = {"prologue.cuh", "Prologue", prologue_constants(problem)};
  program.constants.insert(
      program.constants.end(),
      {{"kWarps", plan.warps},
       {"kChunks", plan.chunks},
       flag("kRegular", plan.regular),
       flag("kInShared", plan.place == RowsPlan::Place::shared_memory),
       flag("kMeasures", problem.measures),
       layout_constant(problem.expands ? ScaleLayout::row_major : problem.scale_layout)});
  return program;
}

class RowsKernel final : public Kernel<Prologue> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.rows.count > kMaxExtent ||
        std::max(problem.columns, problem.input_columns()) > kMaxExtent) {
      return "more than 2^30 rows or columns";
    }
    return std::nullopt;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    const bool in_scratch = plan_rows(problem, hardware, false).place == RowsPlan::Place::scratch;
    return in_scratch ? problem.rows.count * working_row_bytes(problem) : 0;
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, plan_rows(problem, hardware, true)),
            program_of(problem, plan_rows(problem, hardware, false))};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const RowsPlan plan = plan_rows(problem, execution.hardware, is_aligned(operands));
    const device::PrologueParams params = {
        .input = input_params(problem, operands.input),
        .segments = static_cast<device::u32>(plan.segments),
        .workspace = device_bytes(execution.scratch),
        .working_row_bytes = working_row_bytes(problem),
        .output = device_bytes(operands.output.data),
        .output_row_bytes = operands.output.row_bytes,
        .residual_sum = device_bytes(operands.residual_sum.data),
        .residual_sum_row_bytes = operands.residual_sum.row_bytes,
        .scales = {operands.scales, problem.rows.count, problem.scales_per_row()},
        .zeros = operands.zeros,
        .outer_scales = operands.outer_scales,
        .sums = operands.sums,
        .largest = operands.largest,
        .counters = execution.counters,
    };
    const bool in_shared = plan.place == RowsPlan::Place::shared_memory;
    const LaunchShape shape = {.grid = {problem.rows.count * plan.segments},
                               .shared_bytes = in_shared ? params.working_row_bytes : 0};
    launch(program_of(problem, plan), shape, &params, execution);
  }
};

}  // namespace

std::string_view activation_tag(Activation activation) {
  // In the order of `Activation`.
  constexpr std::array kTags = {"Identity", "Relu", "Silu", "Gelu", "GeluTanh"};
  return kTags.at(static_cast<std::size_t>(activation));
}

std::vector<Program::Constant> prologue_constants(const Prologue::Problem& problem) {
  std::vector<Program::Constant> constants =
      scaling_constants(problem.quantization, problem.scaling);
  constants.insert(constants.end(),
                   {
                       {"Input", problem.input},
                       {"Operand", problem.output()},
                       {"Gate", problem.gate ? activation_tag(*problem.gate) : "Absent"},
                       flag("kClampsGate", problem.clamped_gate.has_value()),
                       flag("kResidual", problem.residual),
                       flag("kAddsAfterNorm", problem.adds_after_norm),
                       {"Norm", norm_tag(problem.norm)},
                       {"NormParameter", problem.norm ? problem.norm->parameters : DType::f32},
                       flag("kStrided", problem.column_map.strided),
                       flag("kReorders", problem.column_map.reordered_from.has_value()),
                       flag("kMultiplies", problem.column_map.multiplied),
                       flag("kByExpert", problem.rows.experts != 0),
                       flag("kClamps", problem.clamp.has_value()),
                       {"kScaleColumns", problem.block_columns()},
                       flag("kExpands", problem.expands),
                       type_or_absent("RowSum", problem.sums),
                   });
  return constants;
}

bool can_fuse(const Prologue::Problem& problem) {
  if (problem.residual || problem.adds_after_norm || problem.measures) {
    return false;
  }
  if (!problem.quantization || problem.expands) {
    return true;
  }
  return problem.block_columns() == 0 && problem.quantization->scale_type == DType::f32 &&
         problem.quantization->zero_points == ZeroPoints::none;
}

device::InputParams input_params(const Prologue::Problem& problem, const Input& input) {
  const Clamp clamp = problem.clamp.value_or(Clamp{});
  const ClampedGate gate = problem.clamped_gate.value_or(ClampedGate{});
  return {
      .values = device_bytes(input.values.data),
      .row_bytes = input.values.row_bytes,
      .columns = static_cast<int>(problem.columns),
      .source_columns = static_cast<int>(problem.input_columns()),
      .gather = problem.rows.gathered ? input.gather : nullptr,
      .norm_weight = input.norm_weight,
      .norm_bias = input.norm_bias,
      .epsilon = problem.norm ? problem.norm->epsilon : 0,
      .column_bytes = input.column_bytes,
      .residual = device_bytes(input.residual.data),
      .residual_row_bytes = input.residual.row_bytes,
      .order = input.order,
      .multipliers = input.multipliers,
      .row_experts = input.row_experts,
      .stacked_columns = static_cast<int>(stacked_columns(problem.columns)),
      .gate_limit = gate.limit,
      .gate_alpha = gate.alpha,
      .clamp_low = clamp.low,
      .clamp_high = clamp.high,
      .scaling = scaling_params(problem.quantization.value_or(Quantization{}), input.given,
                                problem.power_of_two_scales),
  };
}

KernelList<Prologue> prologue_kernels() {
  static const RowsKernel kRows;
  static const std::array<const Kernel<Prologue>*, 1> kKernels = {&kRows};
  return kKernels;
}

}  // namespace narrowgauge::cuda
