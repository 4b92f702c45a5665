#pragma once

#include <numbers>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernels/attention_params.h"
#include "backends/cuda/scaling.h"
#include "ops/attention.h"
#include "ops/kernel.h"

// The options of `Attend` as the hooks of `kernels/attention_{cache,variant}.cuh` take them.
namespace narrowgauge::cuda {

[[nodiscard]] inline device::CacheShape cache_shape(const Attend::Problem& problem) {
  const CacheFormat& cache = problem.cache;
  return {.head_size = static_cast<int>(problem.heads.size),
          .value_size = static_cast<int>(problem.heads.value_size()),
          .coded = cache.codes.has_value(),
          .token_scales = cache.codes && cache.token_scales,
          .latent = cache.latent};
}

[[nodiscard]] inline Program as_variant(Program program, const Attend::Problem& problem) {
  const Score& score = problem.score;
  const Mask& mask = problem.mask;
  program.constants.insert(program.constants.end(),
                           {
                               {"kGroup", problem.heads.group()},
                               {"Cached", problem.cache.element(problem.dtype)},
                               flag("kTokenScales", cache_shape(problem).token_scales),
                               flag("kLatent", problem.cache.latent),
                               flag("kWritesLogSums", problem.log_sums != Attend::LogSums::unused),
                               flag("kMergesLogSums", problem.log_sums == Attend::LogSums::merged),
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
      .depths = tables.depths,
  };
}

/// All but how the work is divided.
[[nodiscard]] inline device::AttentionParams attention_params(const Attend::Problem& problem,
                                                              const Attend::Operands& operands,
                                                              const Execution& execution) {
  return {
      .queries = strided_rows(operands.queries),
      .output = strided_rows(operands.output),
      .batch = paged_batch(problem, operands),
      .key_scales = operands.cache.key_scales,
      .value_scales = operands.cache.value_scales,
      .value_size = static_cast<int>(problem.heads.value_size()),
      .sequences = static_cast<int>(problem.batch.sequences),
      .row_tiles = 0,
      .min_split_keys = 0,
      .line = {},
      .score = score_params(problem.score, operands.score),
      .mask = mask_params(problem.mask, operands.mask),
      .log_sums = operands.log_sums,
      .partials = reinterpret_cast<float*>(execution.scratch),
      .counters = execution.counters,
  };
}

}  // namespace narrowgauge::cuda
