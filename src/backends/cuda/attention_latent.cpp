#include "backends/cuda/attention_latent.h"

#include <algorithm>

#include "backends/cuda/attention_tiled.h"
#include "backends/cuda/attention_variant.h"
#include "backends/cuda/compiler.h"
#include "backends/cuda/kernels/attention_latent_params.h"
#include "backends/cuda/splitting.h"

namespace narrowgauge::cuda {
namespace {

using Shape = device::LatentAttentionShape;
using device::MergeParams;
using device::SplitTile;

Shape shape_of(const Attend::Problem& problem) {
  return {.head_size = static_cast<int>(problem.heads.size),
          .value_size = static_cast<int>(problem.heads.value_size())};
}

int box_keys(const Attend::Problem& problem) {
  return static_cast<int>(std::min<std::int64_t>(problem.cache.page_tokens, Shape::kKeys));
}

/// The most that one sequence has for a key/value head.
std::int64_t sequence_rows(const Attend::Problem& problem) {
  return problem.batch.max_new_tokens * problem.heads.group();
}

/// How many lines lie side by side. Each must get as many of every sequence's tiles as the others.
std::int64_t count_lines(const Attend::Problem& problem, const Hardware& hardware) {
  // Keys that so many tiles share no longer wait for memory, and more lines would leave more
  // multiprocessors over.
  constexpr std::int64_t kMaxLines = 8;
  const BatchShape& batch = problem.batch;
  const std::int64_t group = problem.heads.group();
  std::int64_t common_tiles = 1;
  if (batch.tokens == batch.sequences * batch.max_new_tokens) {
    common_tiles = ceil_div(sequence_rows(problem), Shape::kRows);
  } else if (group % Shape::kRows == 0) {
    common_tiles = group / Shape::kRows;
  }
  std::int64_t lines = std::min<std::int64_t>(kMaxLines, hardware.processors);
  while (common_tiles % lines != 0) {
    --lines;
  }
  return lines;
}

class LatentKernel final : public Kernel<Attend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.flash_latent"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (!problem.cache.latent) {
      return "needs a latent cache";
    }
    if (hardware.compute_capability != kHopperCapability) {
      return "needs compute capability 9.0 (Hopper)";
    }
    if (problem.heads.size < Shape::kLineChannels) {
      return "needs a head size of 64 or more";
    }
    if (problem.score.bias != Score::Bias::none) {
      return "has no registers for a bias";
    }
    return tensor_core_refusal(problem);
  }

  /// The parts of split tiles, and then the list of those tiles.
  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return parts_bytes(problem, hardware) + hardware.processors * std::int64_t{sizeof(SplitTile)};
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {attention_program(problem), merge_program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const Hardware& hardware = execution.hardware;
    const std::int64_t lines = count_lines(problem, hardware);
    const Grid grid = {.x = hardware.processors / lines, .z = lines};

    device::LatentAttentionParams params = {
        .keys = {},
        .attention = attention_params(problem, operands, execution),
        .split_tiles =
            reinterpret_cast<SplitTile*>(execution.scratch + parts_bytes(problem, hardware))};
    params.attention.min_split_keys = Shape::kKeys;
    params.attention.line = {
        .use = device::LineUse::always,
        .blocks = static_cast<int>(grid.x),
        .sequence_tiles = static_cast<int>(ceil_div(sequence_rows(problem), Shape::kRows) / lines)};
    if (!problem.cache.codes) {
      map_cache({operands.cache.keys, problem.heads.size}, box_keys(problem), execution.device,
                params.keys);
    }
    launch(attention_program(problem),
           {.grid = grid, .shared_bytes = shape_of(problem).shared_bytes()}, &params, execution);

    merge(problem,
          {.attention = params.attention,
           .split_tiles = params.split_tiles,
           .blocks = static_cast<int>(grid.x * grid.z)},
          execution);
  }

 private:
  static std::int64_t parts_bytes(const Problem& problem, const Hardware& hardware) {
    const int row_floats = device::partial_row_floats(shape_of(problem).channels());
    return bytes_of(DType::f32, max_split_blocks(hardware) * Shape::kRows * row_floats);
  }

  static Program attention_program(const Problem& problem) {
    return as_variant({.header = "attention_latent.cuh",
                       .kernel = "LatentAttention",
                       .constants = {{"Element", problem.dtype},
                                     {"kHeadSize", problem.heads.size},
                                     {"kValueSize", problem.heads.value_size()},
                                     {"kBoxKeys", box_keys(problem)}}},
                      problem);
  }

  static Program merge_program(const Problem& problem) {
    return as_variant({.header = "attention_merge.cuh",
                       .kernel = "MergeParts",
                       .constants = {{"Element", problem.dtype},
                                     {"kRows", Shape::kRows},
                                     {"kKeys", Shape::kKeys},
                                     {"kChannels", shape_of(problem).channels()}}},
                      problem);
  }

  /// In one wave of blocks, which is soon over if no tile was split.
  static void merge(const Problem& problem, const MergeParams& params, const Execution& execution) {
    const std::int64_t rows = std::min<std::int64_t>(sequence_rows(problem), Shape::kRows);
    const std::int64_t wave =
        std::int64_t{execution.hardware.processors} * MergeParams::kBlocksPerSm;
    const Grid grid = {.x = rows, .y = std::clamp<std::int64_t>(wave / rows, 1, params.blocks)};
    launch(merge_program(problem), {.grid = grid}, &params, execution);
  }
};

}  // namespace

const Kernel<Attend>& latent_attention_kernel() {
  static const LatentKernel kLatent;
  return kLatent;
}

}  // namespace narrowgauge::cuda
