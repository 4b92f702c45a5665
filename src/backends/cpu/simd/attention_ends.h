#pragma once

#include <cmath>
#include <utility>

#include "backends/cpu/simd/cache_blocks.h"
#include "backends/cpu/simd/functions.h"

// How both attention kernels take up a query and put down its result.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// One query head of one new token.
struct QueryId {
  std::int64_t token = 0;
  std::int64_t head = 0;
};

/// The channels of a query or of its result.
using HeadBuffer = std::array<float, Heads::kMaxLatentSize>;

/// Fills whole strips with a query times `scale`, and with zeros after it.
inline void read_query(const Attend::Problem& problem, const Matrix& queries, const QueryId& query,
                       float scale, HeadBuffer& channels) {
  const std::int64_t size = problem.heads.size;
  const Numbers row(queries.row(query.token), problem.dtype, problem.heads.query * size);
  const Numbers head = row.slice(query.head * size, size);
  store(splat(0.0F), &channels[padded(size) - kLanes]);
  for (std::int64_t channel = 0; channel < size; channel += kLanes) {
    store(head.load(channel) * splat(scale), &channels[channel]);
  }
}

/// A running softmax, in which a key weighs exp(score - maximum). The maximum is always finite.
struct Softmax {
  float maximum = std::numeric_limits<float>::lowest();
  float sum = 0;

  [[nodiscard]] HWY_INLINE float weight_of(float score) const {
    return hn::GetLane(exp_of_negative(splat(score - maximum)));
  }

  /// Raises the maximum to at least `score`. Returns the factor by which all weights have shrunk.
  HWY_INLINE float raise_to(float score) {
    const float earlier = std::exchange(maximum, std::max(maximum, score));
    const float factor = weight_of(earlier);
    sum *= factor;
    return factor;
  }
};

/// What all the keys of a query come to.
struct Attended {
  Softmax softmax;
  /// The weighted sums of the values in whole strips, yet to be multiplied by `value_factor`.
  const float* sums = nullptr;
  float value_factor = 1;
};

/// Joins them with the learned sink and the earlier result, and writes the output and its log sum.
inline void write_result(const Attend::Problem& problem, const Attend::Operands& operands,
                         const QueryId& query, const Attended& keys) {
  const std::int64_t number = query.token * problem.heads.query + query.head;
  const bool merges = problem.log_sums == Attend::LogSums::merged;
  Softmax all = keys.softmax;
  float keys_weight = 1;
  const auto join = [&](float score) {
    keys_weight *= all.raise_to(score);
    const float weight = all.weight_of(score);
    all.sum += weight;
    return weight;
  };
  if (problem.score.learned_sinks) {
    join(operands.score.sinks[query.head]);
  }
  const float earlier_weight = merges ? join(operands.log_sums[number]) : 0;
  if (problem.log_sums != Attend::LogSums::unused) {
    operands.log_sums[number] = all.maximum + std::log(all.sum);
  }

  const float normaliser = all.sum == 0 ? 0 : 1 / all.sum;
  const Floats keys_share = splat(keys_weight * normaliser * keys.value_factor);
  const Floats earlier_share = splat(earlier_weight * normaliser);
  const std::int64_t size = problem.heads.value_size();
  const Numbers row(operands.output.row(query.token), problem.dtype, problem.heads.query * size);
  const Numbers output = row.slice(query.head * size, size);
  const float* sums = keys.sums;
  for (std::int64_t channel = 0; channel < size; channel += kLanes) {
    const Floats part = load(sums + channel) * keys_share;
    output.store(channel, merges ? hn::MulAdd(output.load(channel), earlier_share, part) : part);
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
