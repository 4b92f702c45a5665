#pragma once

#include "cache_append_params.h"
#include "numbers.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

/// Two channels of a head.
struct ChannelPair {
  float first;
  float second;
};

struct Turn {
  float cosine = 1;
  float sine = 0;

  /// Whole turns are taken off in double precision. That is as accurate at large angles as
  /// `sincosf`, whose own reduction needs local memory.
  static __device__ Turn by(float radians, float amplitude) {
    constexpr double kTurnsPerRadian = 0.15915494309189533577;
    const double turns = radians * kTurnsPerRadian;
    Turn turn;
    sincospif(2 * static_cast<float>(turns - rint(turns)), &turn.sine, &turn.cosine);
    return {turn.cosine * amplitude, turn.sine * amplitude};
  }

  __device__ ChannelPair apply(ChannelPair pair) const {
    return {pair.first * cosine - pair.second * sine, pair.second * cosine + pair.first * sine};
  }
};

/// A thread moves the same two channels of a few heads, so that one angle serves them all.
template <class Config>
class AppendToCache {
 public:
  using Params = CacheAppendParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const AppendToCache thread(params);
    wait_for_previous_kernel();
    // A norm needs every thread of the block at its barrier.
    if (Config::kNormalizes || thread.first_head_ < thread.heads_) {
      thread.append();
    }
  }

 private:
  using T = typename Config::Element;
  using Pairs = ChannelPair[Params::kThreadHeads];
  static constexpr int kHeads = Params::kThreadHeads;

  __device__ explicit AppendToCache(const Params& params) : params_(params) {}

  __device__ void append() const {
    const PagedBatch& batch = params_.batch;
    const int sequence = params_.sequence_of[token_];
    Pairs pairs;
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const T* const source = head_in_row(min(first_head_ + index, heads_ - 1));
      pairs[index] = {to_float(source[first_]), to_float(source[second_])};
    }
    const float angle = rotates_ ? params_.positions[token_] * frequency(sequence) : 0.0F;
    const int key = batch.cached[sequence] + token_ - batch.first_token[sequence];
    const i64 slot = batch.slot(sequence, key);
    const Turn turn = Turn::by(angle, params_.rotation.amplitude);
    if constexpr (Config::kNormalizes) {
      normalize(pairs);
    }

#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const int head = first_head_ + index;
      if (head < heads_ && has_channels()) {
        const bool turns = rotates_ && head < first_value_head_;
        const ChannelPair result = turns ? turn.apply(pairs[index]) : pairs[index];
        T* const channels = destination(head, slot);
        channels[first_] = from_float<T>(result.first);
        channels[second_] = from_float<T>(result.second);
      }
    }
  }

  /// Only a norm's teams have threads to spare.
  __device__ bool has_channels() const {
    return !Config::kNormalizes || 2 * pair_ < size_;
  }

  __device__ float frequency(int sequence) const {
    const RotationParams& rotation = params_.rotation;
    if constexpr (Config::kExtendsRotation) {
      const double excess = params_.lengths[sequence] - rotation.original_length;
      if (excess > 0) {
        const float frequency = rotation.frequencies[rotation.pairs + pair_];
        if (rotation.growth == 0) {
          return frequency;
        }
        const double stretch = 1 + rotation.growth * (excess / rotation.original_length);
        const double share = static_cast<double>(pair_) / max(rotation.pairs - 1, 1);
        return static_cast<float>(frequency * exp2(-share * log2(stretch)));
      }
    }
    return rotation.frequencies[pair_];
  }

  __device__ void normalize(Pairs& pairs) const {
    __shared__ float squares_of_warps[kHeads][kThreads / kWarpSize];
    const int warp = threadIdx.x / kWarpSize;
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const auto [first, second] = pairs[index];
      const float squares = first * first + (second_ != first_ ? second * second : 0.0F);
      const float of_warp = reduce_lanes(has_channels() ? squares : 0.0F, Sum{});
      if (lane_index() == 0) {
        squares_of_warps[index][warp] = of_warp;
      }
    }
    __syncthreads();

    const HeadNormParams& norm = params_.norm;
    const int team_warps = params_.team_threads / kWarpSize;
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const int head = first_head_ + index;
      if (head < first_value_head_) {
        float squares = 0;
        for (int member = 0; member < team_warps; ++member) {
          squares += squares_of_warps[index][warp / team_warps * team_warps + member];
        }
        const float factor = rsqrtf(squares / size_ + norm.epsilon);
        const float* weights = head < params_.query_heads ? norm.query_weights : norm.key_weights;
        pairs[index].first *= factor * weights[first_];
        pairs[index].second *= factor * weights[second_];
      }
    }
  }

  /// Heads are counted through queries, keys and values.
  __device__ T* head_in_row(int head) const {
    return params_.qkv.template row<T>(token_) + head * size_;
  }

  __device__ T* destination(int head, i64 slot) const {
    const PagedBatch& batch = params_.batch;
    if (head >= first_value_head_) {
      return static_cast<T*>(batch.values) + batch.offset(slot, head - first_value_head_);
    }
    if (head >= params_.query_heads) {
      return static_cast<T*>(batch.keys) + batch.offset(slot, head - params_.query_heads);
    }
    return head_in_row(head);
  }

  const Params& params_;
  const int token_ = blockIdx.x;
  const int size_ = params_.batch.head_size;
  const int first_value_head_ = params_.query_heads + params_.batch.key_value_heads;
  const int heads_ = first_value_head_ + params_.batch.key_value_heads;

  const int thread_ = blockIdx.y * kThreads + threadIdx.x;
  const int first_head_ = thread_ / params_.team_threads * kHeads;
  const int pair_ = thread_ % params_.team_threads;
  const bool rotates_ = pair_ < params_.rotation.pairs;
  // Channels past the rotation pair up with their neighbours, and an odd last one with itself.
  const int first_ = rotates_ ? pair_ : min(2 * pair_, size_ - 1);
  const int second_ = rotates_ ? pair_ + params_.rotation.pairs : min(first_ + 1, size_ - 1);
};

}  // namespace narrowgauge::device
