#pragma once

#include "attention_tile.cuh"
#include "blocks.cuh"
#include "pipeline.cuh"

// How a tile's results leave the blocks of an attention kernel.
namespace narrowgauge::device {

constexpr float kLog2E = 1.44269504F;

/// Four channels of a row's weighted sum of values, over some of its keys.
struct PartialQuad {
  Vector<float, 4> sums = {};
  RunningSoftmax softmax;

  __device__ void merge(const PartialQuad& other) {
    const float own_weight = softmax.raise(other.softmax.largest);
    const float other_weight = fast_exp2(other.softmax.largest - softmax.offset());
    softmax.sum += other.softmax.sum * other_weight;
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      sums[channel] = sums[channel] * own_weight + other.sums[channel] * other_weight;
    }
  }
};

/// Results of one tile over several parts of its keys, in shared or global memory.
template <int kRows, int kChannels>
struct Partials {
  static constexpr int kRowFloats = partial_row_floats(kChannels);
  static constexpr int kPartFloats = kRows * kRowFloats;

  float* data;

  __device__ float* sums(int part, int row) const {
    return data + part * kPartFloats + row * kRowFloats;
  }

  __device__ Partials from(int part) const { return {sums(part, 0)}; }

  __device__ RunningSoftmax& softmax(int part, int row) const {
    return *reinterpret_cast<RunningSoftmax*>(sums(part, row) + kChannels);
  }

  __device__ Vector<float, 4>& quad(int part, int row, int channel) const {
    return *reinterpret_cast<Vector<float, 4>*>(sums(part, row) + channel);
  }

  /// Merges in the order of the parts, with the loads of `kBatch` of them in flight.
  template <int kBatch>
  __device__ PartialQuad merged(int parts, int row, int channel) const {
    PartialQuad result;
    for (int first = 0; first < parts; first += kBatch) {
      PartialQuad batch[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + index < parts) {
          batch[index] = {quad(first + index, row, channel), softmax(first + index, row)};
        }
      }
#pragma unroll
      for (const PartialQuad& part : batch) {
        result.merge(part);
      }
    }
    return result;
  }
};

/// Adds what does not come from the tile's keys: a learned sink, and an earlier call's result, of
/// which `earlier` are the same four channels.
template <class Tile>
__device__ inline PartialQuad completed(const Tile& tile, int row, PartialQuad result,
                                        const Vector<float, 4>& earlier = {}) {
  const AttentionParams& params = tile.params;
  if constexpr (Tile::Cache::kStaticScales) {
    const float value_scale = params.value_scales[tile.head];
#pragma unroll
    for (float& sum : result.sums.items) {
      sum *= value_scale;
    }
  }
  if constexpr (Tile::kLearnedSinks) {
    const float sink = __ldg(params.score.sinks + tile.query(row).head);
    result.merge({.softmax = {.largest = sink * kLog2E, .sum = 1}});
  }
  if constexpr (Tile::kMergesLogSums) {
    result.merge({earlier, {.largest = tile.log_sum_of(row) * kLog2E, .sum = 1}});
  }
  return result;
}

template <class T, class Tile>
__device__ inline void store_output(const Tile& tile, int row, int channel,
                                    const PartialQuad& of_keys) {
  T* const output = tile.template output_of<T>(row) + channel;
  const int remaining = tile.params.value_size - channel;
  Vector<float, 4> earlier = {};
  if constexpr (Tile::kMergesLogSums) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      earlier[index] = index < remaining ? to_float(output[index]) : 0.0F;
    }
  }

  const PartialQuad result = completed(tile, row, of_keys, earlier);
  const bool saw_no_key = Tile::kMayWeighNothing && result.softmax.sum == 0;
  const float normaliser = saw_no_key ? 0.0F : __frcp_rn(result.softmax.sum);
  Vector<T, 4> rounded;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    rounded[index] = from_float<T>(result.sums[index] * normaliser);
  }

  if (remaining >= 4 && reinterpret_cast<u64>(output) % sizeof(rounded) == 0) {
    *reinterpret_cast<Vector<T, 4>*>(output) = rounded;
    return;
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (index < remaining) {
      output[index] = rounded[index];
    }
  }
}

/// `results(take)` calls `take(row, channel, quad)` on this thread's share of a tile's results.
template <class T, int kThreads, class Tile, class Results>
__device__ inline void store_results(const Tile& tile, Results results) {
  results([&](int row, int channel, const PartialQuad& quad) {
    store_output<T>(tile, row, channel, quad);
  });
  if constexpr (Tile::kMergesLogSums) {
    // Every channel of a row has to have read the earlier logarithm.
    synchronize_first<kThreads>();
  }
  if constexpr (Tile::kWritesLogSums) {
    results([&](int row, int channel, const PartialQuad& quad) {
      if (channel == 0) {
        const RunningSoftmax softmax = completed(tile, row, quad).softmax;
        tile.log_sum_of(row) = (softmax.largest + log2f(softmax.sum)) * (1 / kLog2E);
      }
    });
  }
}

/// Results that any thread can get from `quad_at(row, channel)`, shared out among `kThreads`.
template <int kThreads, int kChannels, class Tile, class QuadAt>
__device__ inline auto shared_out(const Tile& tile, QuadAt quad_at) {
  return [&tile, quad_at](auto take) {
    constexpr int kRowQuads = kChannels / 4;
    for (int quad = threadIdx.x; quad < tile.rows * kRowQuads; quad += kThreads) {
      const int row = quad / kRowQuads;
      const int channel = quad % kRowQuads * 4;
      take(row, channel, quad_at(row, channel));
    }
  };
}

template <class T, int kThreads, int kChannels, class Tile>
__device__ inline void finish_keyless_tile(const Tile& tile) {
  const auto nothing = [](int /*row*/, int /*channel*/) { return PartialQuad{}; };
  store_results<T, kThreads>(tile, shared_out<kThreads, kChannels>(tile, nothing));
}

/// Stores this block's part of a split tile, and returns where all of its parts go.
template <int kRows, int kChannels, class Tile, class Results>
__device__ inline Partials<kRows, kChannels> store_part(const Tile& tile, Results results) {
  const auto parts = Partials<kRows, kChannels>{tile.params.partials}.from(tile.meeting.first_part);
  results([&](int row, int channel, const PartialQuad& quad) {
    parts.quad(tile.meeting.part, row, channel) = quad.sums;
    if (channel == 0) {
      parts.softmax(tile.meeting.part, row) = quad.softmax;
    }
  });
  return parts;
}

/// Takes a block's results to the output. If the tile is split, any threads beyond `kThreads` must
/// be about to exit.
template <class T, int kThreads, int kRows, int kChannels, class Tile, class Results>
__device__ inline void finish_tile(const Tile& tile, Results results) {
  if (tile.splits == 1) {
    store_results<T, kThreads>(tile, results);
    return;
  }

  const auto of_blocks = store_part<kRows, kChannels>(tile, results);
  if (arrives_last(tile.params.counters + tile.meeting.counter, tile.splits)) {
    const auto merged = [&](int row, int channel) {
      return of_blocks.template merged<8>(tile.splits, row, channel);
    };
    store_results<T, kThreads>(tile, shared_out<kThreads, kChannels>(tile, merged));
  }
}

/// The same, for `kParts` results that the block's warps have just put in shared memory.
template <class T, int kThreads, int kParts, class Tile, int kRows, int kChannels>
__device__ inline void merge_and_finish_tile(const Tile& tile,
                                             Partials<kRows, kChannels> of_warps) {
  __syncthreads();
  const auto merged = [&](int row, int channel) {
    return of_warps.template merged<kParts>(kParts, row, channel);
  };
  finish_tile<T, kThreads, kRows, kChannels>(tile, shared_out<kThreads, kChannels>(tile, merged));
}

}  // namespace narrowgauge::device
