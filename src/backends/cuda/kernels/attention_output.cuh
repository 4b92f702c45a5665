#pragma once

#include "attention_tile.cuh"
#include "blocks.cuh"
#include "pipeline.cuh"

// How a tile's results leave the blocks of an attention kernel.
namespace narrowgauge::device {

constexpr float kLog2E = 1.44269504F;

/// What a thread has of a row's weighted sum of values: four of every 16 channels.
template <int kCount>
struct Quads {
  int first_channel;
  Vector<float, 4> sums[kCount];
};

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

/// A row's softmax with what does not come from the tile's keys: a learned sink, and an earlier
/// call's result.
struct CompletedSoftmax {
  RunningSoftmax softmax;
  /// What the sums over the tile's keys count for in it, and what the earlier output does.
  float own_weight = 1;
  float earlier_weight = 0;

  template <class Tile>
  __device__ CompletedSoftmax(const Tile& tile, int row, RunningSoftmax of_keys)
      : softmax(of_keys) {
    if constexpr (Tile::kLearnedSinks) {
      add(__ldg(tile.params.score.sinks + tile.query(row).head));
    }
    if constexpr (Tile::kMergesLogSums) {
      earlier_weight = add(tile.log_sum_of(row));
    }
  }

 private:
  /// Returns the score's weight.
  __device__ float add(float score) {
    const float exponent = __fmul_rn(score, kLog2E);
    own_weight *= softmax.raise(exponent);
    const float weight = fast_exp2(exponent - softmax.offset());
    softmax.sum += weight;
    return weight;
  }
};

template <class T, class Tile, int kCount>
__device__ inline void store_output(const Tile& tile, int row, RunningSoftmax of_keys,
                                    const Quads<kCount>& quads) {
  const CompletedSoftmax completed(tile, row, of_keys);
  const bool saw_no_key = Tile::kMayWeighNothing && completed.softmax.sum == 0;
  const float normaliser = saw_no_key ? 0.0F : __frcp_rn(completed.softmax.sum);
  const float value_scale = Tile::Cache::kStaticScales ? tile.params.value_scales[tile.head] : 1;
  const float own_factor = completed.own_weight * normaliser * value_scale;
  const float earlier_factor = completed.earlier_weight * normaliser;

  T* const output = tile.template output_of<T>(row) + quads.first_channel;
  const int remaining = tile.params.value_size - quads.first_channel;
  const auto rounded = [&](int quad, int index) {
    const float own = quads.sums[quad][index] * own_factor;
    if constexpr (Tile::kMergesLogSums) {
      return from_float<T>(own + to_float(output[quad * 16 + index]) * earlier_factor);
    }
    return from_float<T>(own);
  };

  using Rounded = Vector<T, 4>;
  if (remaining % 4 == 0 && reinterpret_cast<u64>(output) % sizeof(Rounded) == 0) {
#pragma unroll
    for (int quad = 0; quad < kCount; ++quad) {
      if (quad * 16 < remaining) {
        *reinterpret_cast<Rounded*>(output + quad * 16) = {rounded(quad, 0), rounded(quad, 1),
                                                           rounded(quad, 2), rounded(quad, 3)};
      }
    }
    return;
  }
#pragma unroll
  for (int number = 0; number < 4 * kCount; ++number) {
    if (const int offset = number / 4 * 16 + number % 4; offset < remaining) {
      output[offset] = rounded(number / 4, number % 4);
    }
  }
}

/// `results(take)` calls `take(row, softmax, quads)` on this thread's share of a tile's results.
/// Finding a row and its normaliser takes far longer than storing a quad, so it gives many at once.
template <class T, int kThreads, class Tile, class Results>
__device__ inline void store_results(const Tile& tile, Results results) {
  results([&](int row, RunningSoftmax of_keys, const auto& quads) {
    store_output<T>(tile, row, of_keys, quads);
  });
  if constexpr (Tile::kMergesLogSums) {
    // Every channel of a row has to have read the earlier logarithm.
    synchronize_first<kThreads>();
  }
  if constexpr (Tile::kWritesLogSums) {
    results([&](int row, RunningSoftmax of_keys, const auto& quads) {
      if (quads.first_channel == 0) {
        const RunningSoftmax softmax = CompletedSoftmax(tile, row, of_keys).softmax;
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
      const PartialQuad result = quad_at(row, channel);
      take(row, result.softmax, Quads<1>{channel, {result.sums}});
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
  results([&]<int kCount>(int row, RunningSoftmax softmax, const Quads<kCount>& quads) {
#pragma unroll
    for (int quad = 0; quad < kCount; ++quad) {
      parts.quad(tile.meeting.part, row, quads.first_channel + quad * 16) = quads.sums[quad];
    }
    if (quads.first_channel == 0) {
      parts.softmax(tile.meeting.part, row) = softmax;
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
    // The fewer its rows, the more parts a tile has.
    constexpr int kBatch = kRows <= 16 ? 16 : 8;
    const auto merged = [&](int row, int channel) {
      return of_blocks.template merged<kBatch>(tile.splits, row, channel);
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
