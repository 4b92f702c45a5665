#pragma once

#include "ranks.cuh"
#include "routing_params.h"
#include "threads.cuh"

// How a warp ranks and scores the logits of one token, which it holds in registers.
namespace narrowgauge::device {

/// A lane's share of a number for each expert, or for each group.
template <int kCount>
using LaneValues = Vector<float, kCount>;

/// Whose number a lane's i-th is.
__device__ inline int owner_of(int i) {
  return i * kWarpSize + lane_index();
}

/// Hands out indices from the largest value down. Ties go to the lower index.
template <int kCount>
class Ranking {
 public:
  /// Only indices for which `takes_part(index)` holds are handed out.
  template <class TakesPart>
  __device__ Ranking(const LaneValues<kCount>& values, TakesPart takes_part) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ranks_[i] = takes_part(owner_of(i)) ? rank_of(values[i]) : kOut;
    }
  }

  __device__ int take_best() {
    u32 own_rank = ranks_[0];
    u32 own_index = owner_of(0);
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      own_index = ranks_[i] > own_rank ? owner_of(i) : own_index;
      own_rank = max(own_rank, ranks_[i]);
    }
    const u32 best_rank = __reduce_max_sync(kWholeWarp, own_rank);
    const int best = __reduce_min_sync(kWholeWarp, own_rank == best_rank ? own_index : ~0U);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ranks_[i] = owner_of(i) == best ? kOut : ranks_[i];
    }
    return best;
  }

 private:
  /// Below the rank of minus infinity.
  static constexpr u32 kOut = 0;

  u32 ranks_[kCount];
};

template <int kCount>
__device__ inline float largest_of(const LaneValues<kCount>& values) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    largest = fmaxf(largest, values[i]);
  }
  return value_of_rank(__reduce_max_sync(kWholeWarp, rank_of(largest)));
}

template <int kCount, class Term>
__device__ inline float sum_of(const LaneValues<kCount>& values, Term term) {
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sum += term(values[i]);
  }
  return reduce_lanes(sum, Sum());
}

// The values of a configuration's `Score`. Each is made from all the logits, padded with minus
// infinity, and then scores a logit. Only the mixer minds which slot that was picked for.

class SoftmaxScore {
 public:
  template <int kCount>
  __device__ SoftmaxScore(const LaneValues<kCount>& logits, const RouterParams& /*params*/)
      : largest_(largest_of(logits)),
        sum_(sum_of(logits, [this](float logit) { return expf(logit - largest_); })) {}

  __device__ float of(float logit, int /*slot*/) const { return expf(logit - largest_) / sum_; }

 private:
  float largest_;
  float sum_;
};

struct SigmoidScore {
  template <int kCount>
  __device__ SigmoidScore(const LaneValues<kCount>& /*logits*/, const RouterParams& /*params*/) {}

  __device__ float of(float logit, int /*slot*/) const { return sigmoid(logit); }
};

class SparseMixerScore {
 public:
  template <int kCount>
  __device__ SparseMixerScore(LaneValues<kCount> logits, const RouterParams& params)
      : first_(score_largest(logits, params.mixer_epsilon)) {
    const int pick = Ranking<kCount>(logits, [](int) { return true; }).take_best();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] = owner_of(i) == pick ? minus_infinity() : logits[i];
    }
    second_ = score_largest(logits, params.mixer_epsilon);
  }

  __device__ float of(float /*logit*/, int slot) const {
    return slot == 0 ? first_ : second_;
  }

 private:
  template <int kCount>
  static __device__ float score_largest(const LaneValues<kCount>& logits, float epsilon) {
    const float largest = largest_of(logits);
    const auto term = [&](float logit) {
      const bool is_far = (largest - logit) / fmaxf(fabsf(logit), largest) > 2.0F * epsilon;
      return is_far ? 0.0F : expf(logit - largest);
    };
    return 1.0F / sum_of(logits, term);
  }

  float first_;
  float second_;
};

}  // namespace narrowgauge::device
