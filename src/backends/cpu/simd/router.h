#pragma once

#include <cmath>
#include <utility>

#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/spans.h"
#include "ops/routing.h"

// One token's choice of experts. Among the keys that rank them, NaN stands for "out of the race":
// a NaN of the input has become -infinity by then.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

class TokenRouter {
 public:
  TokenRouter(const Routing& routing, std::int64_t experts, const float* selection_bias)
      : routing_(routing), experts_(experts), selection_bias_(selection_bias) {}

  /// Writes `top_k` ids and weights.
  void route(const std::byte* logits, std::int32_t* ids, float* weights) const {
    Buffer score_buffer;
    Buffer key_buffer;
    const std::span<float> scores(score_buffer.data(), experts_);
    const std::span<float> keys(key_buffer.data(), experts_);
    read_floats(logits, DType::f32, scores);
    if (ranks_logits(routing_, selection_bias_ != nullptr)) {
      write_keys(scores, keys);
      write_scores(scores);
    } else {
      write_scores(scores);
      write_keys(scores, keys);
      drop_groups(keys);
    }

    float sum = 0;
    for (std::int64_t slot = 0; slot < routing_.top_k; ++slot) {
      const std::int32_t id = take_best(keys);
      ids[slot] = id;
      weights[slot] = is_mixer() ? take_mixer_score(scores, id) : scores[id];
      sum += weights[slot];
    }
    const float divisor = routing_.renormalize ? sum + 1e-20F : 1;
    for (float& weight : std::span(weights, routing_.top_k)) {
      weight = weight / divisor * routing_.factor;
    }
  }

 private:
  using Buffer = std::array<float, kMaxExperts + kSpanSlack>;

  static constexpr float kOut = std::numeric_limits<float>::quiet_NaN();

  [[nodiscard]] bool is_mixer() const { return routing_.score == RouterScore::sparse_mixer; }

  static HWY_INLINE Floats nan_as_lowest(Floats x) {
    return hn::IfThenElse(hn::IsNaN(x), splat(-kInfinity), x);
  }

  [[nodiscard]] static float best_of(std::span<const float> keys) {
    return greatest_of(keys, [&](Floats x) { return nan_as_lowest(x); });
  }

  /// The first of the best keys, of which there must be one.
  [[nodiscard]] static std::int32_t find_best(std::span<const float> keys) {
    const Floats best = splat(best_of(keys));
    for (std::int64_t index = 0;; index += kLanes) {
      if (const auto lane = hn::FindFirstTrue(kF32, load(&keys[index]) == best); lane >= 0) {
        return static_cast<std::int32_t>(index + lane);
      }
    }
  }

  static std::int32_t take_best(std::span<float> keys) {
    const std::int32_t index = find_best(keys);
    keys[index] = kOut;
    return index;
  }

  /// In place of the logits. The sparse mixer's depend on the pick, so its logits stay.
  void write_scores(std::span<float> values) const {
    if (routing_.score == RouterScore::sigmoid) {
      update_each(values, [&](Floats x, std::int64_t) { return sigmoid(x); });
    } else if (routing_.score == RouterScore::softmax) {
      const float largest = best_of(values);
      update_each(values,
                  [=](Floats x, std::int64_t) { return exp_of_negative(x - splat(largest)); });
      const float sum = sum_over(values, [&](Floats x) { return x; });
      update_each(values, [=](Floats x, std::int64_t) { return x / splat(sum); });
    }
  }

  void write_keys(std::span<const float> values, std::span<float> keys) const {
    const Numbers bias = floats(selection_bias_, experts_);
    for (std::int64_t index = 0; index < experts_; index += kLanes) {
      const Floats addend = selection_bias_ != nullptr ? bias.load(index) : splat(0.0F);
      store(nan_as_lowest(load(&values[index]) + addend), &keys[index]);
    }
  }

  [[nodiscard]] float rank_of_group(std::span<float> keys) const {
    if (routing_.group_rank == GroupRank::best || keys.size() == 1) {
      return best_of(keys);
    }
    float& best = keys[find_best(keys)];
    const float first = std::exchange(best, kOut);
    const float sum = first + best_of(keys);
    best = first;
    return std::isnan(sum) ? -kInfinity : sum;
  }

  void drop_groups(std::span<float> keys) const {
    if (routing_.kept_groups == routing_.groups) {
      return;
    }
    const std::int64_t size = experts_ / routing_.groups;
    Buffer buffer;
    const std::span<float> ranks(buffer.data(), routing_.groups);
    for (std::int64_t group = 0; group < routing_.groups; ++group) {
      ranks[group] = rank_of_group(keys.subspan(group * size, size));
    }
    for (std::int64_t kept = 0; kept < routing_.kept_groups; ++kept) {
      take_best(ranks);
    }
    for (std::int64_t group = 0; group < routing_.groups; ++group) {
      if (!std::isnan(ranks[group])) {
        std::ranges::fill(keys.subspan(group * size, size), kOut);
      }
    }
  }

  /// The pick's softmax among the logits near it, which it then leaves.
  [[nodiscard]] float take_mixer_score(std::span<float> logits, std::int32_t id) const {
    const float pick = logits[id];
    const float threshold = 2 * routing_.mixer_epsilon;
    const float sum = sum_over(logits, [=](Floats x) {
      const Floats distance = (splat(pick) - x) / hn::Max(hn::Abs(x), splat(pick));
      return hn::IfThenZeroElse(distance > splat(threshold), exp_of_negative(x - splat(pick)));
    });
    logits[id] = -kInfinity;
    return 1 / sum;
  }

  const Routing& routing_;
  std::int64_t experts_;
  const float* selection_bias_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
