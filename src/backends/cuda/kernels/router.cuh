#pragma once

#include "router_scores.cuh"

namespace narrowgauge::device {

/// A warp that chooses one token's experts and weighs them. Each lane holds `kLaneExperts`, and
/// `kLaneGroups` of their groups if some are to be dropped.
template <class Config>
class TokenRouter {
  using Score = typename Config::Score;
  static constexpr int kLaneExperts = Config::kLaneExperts;
  static constexpr int kLaneGroups = Config::kLaneGroups;
  static constexpr int kMaxExperts = kLaneExperts * kWarpSize;
  using Values = LaneValues<kLaneExperts>;

 public:
  __device__ TokenRouter(const RouteParams& params, int token)
      : params_(params),
        router_(params.router),
        logits_(router_.logits.row<float>(token)),
        first_slot_(token * params.slots) {}

  __device__ void run() const {
    const Values logits = load(logits_);
    const Values biases =
        router_.selection_bias != nullptr ? load(router_.selection_bias) : Values{};
    const Score score(logits, router_);

    Values keys = logits;
    if (router_.ranks_scores) {
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        keys[i] = score.of(logits[i], 0) + biases[i];
      }
    }
    pick(rank_experts(keys));
    write_slots(score);
  }

 private:
  __device__ Values load(const float* array) const {
    Values values;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      values[i] = owner_of(i) < params_.experts ? array[owner_of(i)] : minus_infinity();
    }
    return values;
  }

  __device__ Ranking<kLaneExperts> rank_experts(const Values& keys) const {
    if constexpr (kLaneGroups != 0) {
      const u32 kept = in_best_groups(keys);
      return {keys, [&](int expert) { return (kept >> (expert / kWarpSize) & 1) != 0; }};
    } else {
      return {keys, [&](int expert) { return expert < params_.experts; }};
    }
  }

  /// Bit i says whether the lane's i-th expert is in a group that is kept.
  __device__ u32 in_best_groups(const Values& keys) const {
    Ranking<kLaneGroups> groups(group_keys(keys),
                                [&](int group) { return group < router_.groups; });
    u32 kept = 0;
#pragma unroll 1
    for (int round = 0; round < router_.kept_groups; ++round) {
      const int first = groups.take_best() * router_.group_size;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const bool is_member = owner_of(i) >= first && owner_of(i) < first + router_.group_size;
        kept |= u32{is_member} << i;
      }
    }
    return kept;
  }

  /// Groups cut across lanes, so the keys go by way of shared memory.
  __device__ auto group_keys(const Values& keys) const {
    // The padding keeps groups of 32 out of each other's banks.
    __shared__ float of_warp[Config::kWarps][kLaneExperts][kWarpSize + 1];
    auto& shared_keys = of_warp[warp_index()];
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      shared_keys[i][lane_index()] = fmaxf(keys[i], minus_infinity());
    }
    __syncwarp();

    LaneValues<kLaneGroups> result = {};
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i) {
      if (owner_of(i) < router_.groups) {
        result[i] = key_of_group(owner_of(i), [&](u32 expert) {
          return shared_keys[expert / kWarpSize][expert % kWarpSize];
        });
      }
    }
    __syncwarp();
    return result;
  }

  template <class KeyOf>
  __device__ float key_of_group(int group, KeyOf key_of) const {
    float best = minus_infinity();
    float second = minus_infinity();
#pragma unroll 4
    for (int member = 0; member < router_.group_size; ++member) {
      const float key = key_of(group * router_.group_size + member);
      second = fmaxf(second, fminf(best, key));
      best = fmaxf(best, key);
    }
    return router_.adds_second ? best + second : best;
  }

  __device__ void pick(Ranking<kLaneExperts> ranking) const {
    u16* const ids = picks();
#pragma unroll 1
    for (int slot = 0; slot < params_.slots; ++slot) {
      const int id = ranking.take_best();
      if (lane_index() == slot % kWarpSize) {
        ids[slot] = id;
      }
    }
  }

  /// Each lane has the slots whose picks it has kept.
  __device__ void write_slots(const Score& score) const {
    const u16* const ids = picks();
    const auto score_of = [&](int slot) { return score.of(logits_[ids[slot]], slot); };
    float sum = 0.0F;
#pragma unroll 1
    for (int slot = lane_index(); slot < params_.slots; slot += kWarpSize) {
      params_.ids[first_slot_ + slot] = ids[slot];
      sum += score_of(slot);
    }
    const float divisor = router_.renormalize ? reduce_lanes(sum, Sum()) + 1e-20F : 1.0F;
#pragma unroll 1
    for (int slot = lane_index(); slot < params_.slots; slot += kWarpSize) {
      router_.weights[first_slot_ + slot] = score_of(slot) / divisor * router_.factor;
    }
  }

  static __device__ u16* picks() {
    __shared__ u16 of_warp[Config::kWarps][kMaxExperts];
    return of_warp[warp_index()];
  }

  const RouteParams& params_;
  const RouterParams& router_;
  const float* logits_;
  int first_slot_;
};

}  // namespace narrowgauge::device
