#pragma once

#include "blocks.cuh"
#include "ranks.cuh"
#include "sampling_params.h"
#include "softmax.cuh"

// Every comparison and sum here is of integers, so no result depends on the order of the threads.
namespace narrowgauge::device {

/// One step of SplitMix64.
__device__ inline u64 mix(u64 state) {
  state += 0x9E3779B97F4A7C15;
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
  return state ^ (state >> 31);
}

/// The block's row. Each token makes a bid, and the highest bid is the pick.
class Auction {
 public:
  /// Logits count from `origin`. The nearer it is to the largest, the less noise is rounded away.
  __device__ Auction(const SamplingParams& params, float origin)
      : params_(params),
        origin_(origin),
        stream_(mix(mix(params.seed) + params.draw + blockIdx.x)) {}

  /// The score's rank, above the complement of the id, so that the lowest id wins a tie.
  __device__ u64 bid(int token, float logit) const {
    float score = logit;
    if (params_.temperature > 0) {
      const float uniform = (static_cast<u32>(mix(stream_ + token) >> 41) + 0.5F) * 0x1p-23F;
      score = (logit - origin_) / params_.temperature - logf(-logf(uniform));
    }
    return u64{rank_of(score)} << 32 | ~static_cast<u32>(token);
  }

  __device__ void award(u64 highest_bid) const {
    if (threadIdx.x == 0) {
      const bool has_pick = static_cast<u32>(highest_bid >> 32) > rank_of(minus_infinity());
      params_.tokens[blockIdx.x] = has_pick ? static_cast<i32>(~static_cast<u32>(highest_bid)) : -1;
    }
  }

 private:
  const SamplingParams& params_;
  float origin_;
  u64 stream_;
};

/// Calls `visit(token, logit)` on this thread's share of the row, with several loads in flight.
template <class Visit>
__device__ inline void scan_row(const SamplingParams& params, Visit visit) {
  constexpr int kBatch = 8;
  const float* const logits = params.logits.row<float>(blockIdx.x);
  const u32 end = params.vocabulary;
  const u32 stride = gridDim.y * SamplingParams::kThreads;
  for (u32 first = blockIdx.y * SamplingParams::kThreads + threadIdx.x; first < end;
       first += kBatch * stride) {
    float batch[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      batch[index] = logits[min(first + index * stride, end - 1)];
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index * stride < end) {
        visit(first + index * stride, batch[index]);
      }
    }
  }
}

/// Without top-k and top-p, one pass decides, and any number of blocks can share it.
template <class Config>
struct SampleAll {
  using Params = SamplingParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const Auction auction(params, 0);
    wait_for_previous_kernel();
    u64 highest = 0;
    scan_row(params,
             [&](int token, float logit) { highest = max(highest, auction.bid(token, logit)); });
    highest = reduce_full_block(highest, Larger{});

    if (gridDim.y > 1) {
      u64* const bids = params.bids + blockIdx.x * gridDim.y;
      if (threadIdx.x == 0) {
        bids[blockIdx.y] = highest;
      }
      if (!arrives_last(params.counters + blockIdx.x, gridDim.y)) {
        return;
      }
      highest = reduce_full_block(threadIdx.x < gridDim.y ? bids[threadIdx.x] : 0, Larger{});
    }
    auction.award(highest);
  }
};

/// The tokens of the block's row that rank at or above a rising floor. Once they are few they are
/// listed in shared memory, and a pass over them no longer reads the row.
class Candidates {
 public:
  __device__ explicit Candidates(const SamplingParams& params) : params_(params) {}

  /// Calls `visit(token, logit)` on this thread's share.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const auto filtered = [&](int token, float logit) {
      if (rank_of(logit) >= floor_) {
        visit(token, logit);
      }
    };
    if (listed_ == kUnlisted) {
      scan_row(params_, filtered);
      return;
    }
    for (int index = threadIdx.x; index < listed_; index += SamplingParams::kThreads) {
      filtered(list().entries[index].token, list().entries[index].logit);
    }
  }

  /// The sum of `weight(logit)` over the candidates of at least `rank`.
  template <class Weight>
  __device__ u64 total(Weight weight, u32 rank = 0) const {
    u64 sum = 0;
    for_each([&](int, float logit) {
      if (rank_of(logit) >= rank) {
        sum += weight(logit);
      }
    });
    return reduce_full_block(sum, [](u64 a, u64 b) { return a + b; });
  }

  __device__ void drop_below(u32 rank) {
    floor_ = max(floor_, rank);
    if (listed_ == kUnlisted) {
      try_to_list();
    }
  }

  /// Raises the floor as far as it can while the candidates still weigh `target` together.
  template <class Weight>
  __device__ void keep_heaviest(Weight weight, u64 target, u32 top_rank) {
    while (floor_ < top_rank) {
      const u32 middle = top_rank - (top_rank - floor_) / 2;
      if (total(weight, middle) >= target) {
        drop_below(middle);
      } else {
        top_rank = middle - 1;
      }
    }
  }

 private:
  static constexpr int kCapacity = 4096;
  static constexpr int kUnlisted = -1;

  struct List {
    struct Entry {
      int token;
      float logit;
    };
    Entry entries[kCapacity];
    int count;
  };

  static __device__ List& list() {
    __shared__ List shared;
    return shared;
  }

  __device__ void try_to_list() {
    if (threadIdx.x == 0) {
      list().count = 0;
    }
    __syncthreads();
    bool overflowed = false;
    for_each([&](int token, float logit) {
      if (!overflowed) {
        const int index = atomicAdd(&list().count, 1);
        overflowed = index >= kCapacity;
        if (!overflowed) {
          list().entries[index] = {token, logit};
        }
      }
    });
    if (__syncthreads_or(overflowed) == 0) {
      listed_ = list().count;
    }
  }

  const SamplingParams& params_;
  u32 floor_ = 0;
  int listed_ = kUnlisted;
};

/// Top-k and top-p each keep the tokens above some threshold, which bisection finds with no sort.
/// A cheap bound first drops most of the row.
template <class Config>
struct SampleTop {
  using Params = SamplingParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  /// The k-th largest of the threads' own top ranks, which at least k tokens reach; 0 if there are
  /// too few threads.
  static __device__ u32 bound_on_kth_rank(u32 own_top_rank, int k) {
    u32 bound = 0;
    for (u32 bit = 0x80000000; bit != 0; bit >>= 1) {
      if (__syncthreads_count(own_top_rank >= (bound | bit)) >= k) {
        bound |= bit;
      }
    }
    return bound;
  }

  static __device__ void keep_top_p(const Params& params, u32 top_rank, Candidates& candidates) {
    const float top = value_of_rank(top_rank);
    // In fixed point, relative to the top logit, which may be infinite.
    const auto mass = [&](float logit) {
      const float exponent = rank_of(logit) == top_rank ? 0 : (logit - top) / params.temperature;
      return __float2ull_rn(expf(fmaxf(exponent, minus_infinity())) * 0x1p32F);
    };
    const double wanted = static_cast<double>(candidates.total(mass)) * params.top_p;

    // Even a whole vocabulary of tokens this light would hold less than what top-p leaves out.
    const float negligible = (1 - params.top_p) / (2.0F * params.vocabulary);
    candidates.drop_below(min(top_rank, rank_of(top + params.temperature * logf(negligible))));
    candidates.keep_heaviest(mass, __double2ull_ru(wanted), top_rank);
  }

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    u32 own_top_rank = 0;
    scan_row(params, [&](int, float logit) { own_top_rank = max(own_top_rank, rank_of(logit)); });
    const u32 top_rank = reduce_full_block(own_top_rank, Larger{});

    Candidates candidates(params);
    if (params.top_k > 0) {
      candidates.drop_below(bound_on_kth_rank(own_top_rank, params.top_k));
      candidates.keep_heaviest([](float) { return 1; }, params.top_k, top_rank);
    }
    if (params.top_p < 1) {
      keep_top_p(params, top_rank, candidates);
    }

    // An infinite origin would turn the top logit into NaN.
    constexpr float kLargestFinite = 0x1.FFFFFEp127F;
    const float origin = fmaxf(-kLargestFinite, fminf(value_of_rank(top_rank), kLargestFinite));
    const Auction auction(params, origin);
    u64 highest = 0;
    candidates.for_each(
        [&](int token, float logit) { highest = max(highest, auction.bid(token, logit)); });
    auction.award(reduce_full_block(highest, Larger{}));
  }
};

}  // namespace narrowgauge::device
