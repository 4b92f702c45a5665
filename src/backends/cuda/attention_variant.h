#pragma once

#include <numbers>

#include "backends/cuda/kernels/attention_params.h"
#include "backends/cuda/scaling.h"
#include "ops/attention.h"

// `Score` and `Mask` as the hooks of `kernels/attention_variant.cuh` take them.
namespace narrowgauge::cuda {

[[nodiscard]] inline Program as_variant(Program program, const Attend::Problem& problem) {
  const Score& score = problem.score;
  const Mask& mask = problem.mask;
  program.constants.insert(program.constants.end(),
                           {
                               flag("kLogn", score.logn_length.has_value()),
                               flag("kCapsScores", score.softcap.has_value()),
                               flag("kAlibi", score.bias == Score::Bias::alibi),
                               flag("kBiasByDistance", score.bias == Score::Bias::by_distance),
                               flag("kBiasByPair", score.bias == Score::Bias::by_pair),
                               flag("kLearnedSinks", score.learned_sinks),
                               flag("kWindowed", mask.window.has_value()),
                               flag("kSinkTokens", mask.sink_tokens > 0),
                               flag("kSeesPrefix", mask.extent == Mask::Extent::prefix),
                               flag("kSeesAll", mask.extent == Mask::Extent::all),
                               flag("kCross", mask.extent == Mask::Extent::cross),
                               flag("kPadded", mask.padded),
                               flag("kCustomAllKeys", mask.custom == Mask::Custom::all_keys),
                               flag("kCustomNewKeys", mask.custom == Mask::Custom::tree),
                               {"kSparseBlock", mask.sparsity ? mask.sparsity->block_tokens : 0},
                               {"kSparseStride", mask.sparsity ? mask.sparsity->stride : 0},
                           });
  return program;
}

/// Whether the hooks need so many registers that a kernel must hold fewer scores at a time.
[[nodiscard]] inline bool has_busy_hooks(const Attend::Problem& problem) {
  return problem.score.bias != Score::Bias::none || problem.mask.has_pattern();
}

[[nodiscard]] inline device::ScoreParams score_params(const Score& score,
                                                      const ScoreTables& tables) {
  const float last_factor = score.softcap.value_or(score.scale);
  return {
      .exponent_scale = static_cast<float>(last_factor * std::numbers::log2e),
      .cap_scale = score.scale / score.softcap.value_or(1),
      .bias_scale = 1 / last_factor,
      .logn_scale = static_cast<float>(1 / std::log2(score.logn_length.value_or(2))),
      .bias = tables.bias,
      .sinks = tables.sinks,
      .reach = static_cast<int>(tables.reach),
  };
}

[[nodiscard]] inline device::MaskParams mask_params(const Mask& mask, const MaskTables& tables) {
  const auto bit_rows = [](const BitRows& bits) {
    return device::BitRowsParams{.data = bits.data, .row_words = static_cast<int>(bits.row_words)};
  };
  const BlockSparsity sparsity = mask.sparsity.value_or(BlockSparsity{});
  return {
      .window = static_cast<int>(mask.sliding_keys()),
      .sink_tokens = static_cast<int>(mask.sink_tokens),
      .local_blocks = sparsity.local_blocks,
      .head_step = sparsity.head_step,
      .prefix_lengths = tables.prefix_lengths,
      .padding = bit_rows(tables.padding),
      .custom = bit_rows(tables.custom),
  };
}

}  // namespace narrowgauge::cuda
