#pragma once

#include "attention_params.h"
#include "numbers.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

struct Turn {
  float cosine = 1;
  float sine = 0;

  /// Whole turns are taken off in double precision. That is as accurate at large angles as
  /// `sincosf`, whose own reduction needs local memory.
  static __device__ Turn by(float radians) {
    constexpr double kTurnsPerRadian = 0.15915494309189533577;
    const double turns = radians * kTurnsPerRadian;
    Turn turn;
    sincospif(2 * static_cast<float>(turns - rint(turns)), &turn.sine, &turn.cosine);
    return turn;
  }
};

/// A thread moves the same two channels of a few heads, so that one angle serves them all.
template <class Config>
struct AppendToCache {
  using Params = CacheAppendParams;
  using T = typename Config::Element;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kHeads = Params::kThreadHeads;

  struct Pair {
    T first;
    T second;
  };

  static __device__ Pair rotate(Pair pair, Turn turn) {
    const float x = to_float(pair.first);
    const float y = to_float(pair.second);
    return {from_float<T>(x * turn.cosine - y * turn.sine),
            from_float<T>(y * turn.cosine + x * turn.sine)};
  }

  /// Where `head`, counted through queries, keys and values, belongs.
  static __device__ T* destination(const Params& params, int head, i64 slot) {
    const PagedBatch& batch = params.batch;
    const int key_head = head - params.query_heads;
    const int value_head = key_head - batch.key_value_heads;
    if (value_head >= 0) {
      return static_cast<T*>(batch.values) + batch.offset(slot, value_head);
    }
    if (key_head >= 0) {
      return static_cast<T*>(batch.keys) + batch.offset(slot, key_head);
    }
    return params.qkv.row<T>(blockIdx.x) + head * batch.head_size;
  }

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const PagedBatch& batch = params.batch;
    const int token = blockIdx.x;
    const int rotated_heads = params.query_heads + batch.key_value_heads;
    const int heads = rotated_heads + batch.key_value_heads;

    const int pairs = ceil_div(batch.head_size, 2);
    const int thread = blockIdx.y * kThreads + threadIdx.x;
    const int first_head = thread / pairs * kHeads;
    const int pair = thread % pairs;
    // Channels past the rotation pair up with their neighbours, and an odd last one with itself.
    const bool rotates = pair < params.rotated_pairs;
    const int first = rotates ? pair : 2 * pair;
    const int second = rotates ? pair + params.rotated_pairs : min(first + 1, batch.head_size - 1);

    wait_for_previous_kernel();
    if (first_head >= heads) {
      return;
    }
    const int sequence = params.sequence_of[token];
    Pair values[kHeads];
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const int head = min(first_head + index, heads - 1);
      const T* const source = params.qkv.row<T>(token) + head * batch.head_size;
      values[index] = {source[first], source[second]};
    }
    const float angle = rotates ? params.positions[token] * params.frequencies[pair] : 0.0F;
    const int key = batch.cached[sequence] + token - batch.first_token[sequence];
    const i64 slot = batch.slot(sequence, key);
    const Turn turn = Turn::by(angle);

#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      const int head = first_head + index;
      if (head < heads) {
        const bool turns = rotates && head < rotated_heads;
        const Pair result = turns ? rotate(values[index], turn) : values[index];
        T* const channels = destination(params, head, slot);
        channels[first] = result.first;
        channels[second] = result.second;
      }
    }
  }
};

}  // namespace narrowgauge::device
