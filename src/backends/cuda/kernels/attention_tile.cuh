#pragma once

#include "attention_variant.cuh"
#include "blocks.cuh"
#include "softmax.cuh"

// What the attention kernels share: which work a block has, and how its result leaves it.
//
// For one key/value head, a sequence's queries form rows, token by token and within a token head by
// head, so that a group's heads read the cache once. A block takes a tile of those rows. If there
// are too few tiles to fill the GPU, several blocks split a tile's keys, and the last one to finish
// merges their results.
namespace narrowgauge::device {

/// `kKeys` keys make one step.
template <class Config, int kRows, int kKeys>
struct AttentionTile {
  using Score = ScoreHook<Config>;
  using Mask = MaskHook<Config>;
  static constexpr bool kLearnedSinks = Config::kLearnedSinks;
  /// A table of biases can hide keys too, with minus infinity.
  static constexpr bool kMayWeighNothing = Mask::kMayHideAll || Score::kGathers;

  const AttentionParams& params;
  int head;
  int sequence;
  int first_token;
  int cached;
  /// Within the sequence.
  int first_row;
  /// Zero or less if the block has nothing to do.
  int rows;
  /// See `MaskHook::shared_keys`.
  int shared_keys;
  /// Sink tokens aside, no row sees a key outside these, and the cache may hold anything there.
  int key_begin;
  int key_end;
  int splits;
  /// Steps of sink tokens alone are numbered as if they came just before that of `key_begin`.
  int sink_steps;
  int first_step;
  int end_step;

  __device__ explicit AttentionTile(const AttentionParams& params, u32 number = blockIdx.x)
      : params(params) {
    const PagedBatch& batch = params.batch;
    head = number % batch.key_value_heads;
    // Late rows see the most keys, so they start first.
    const int index = params.row_tiles - 1 - number / batch.key_value_heads;
    const bool one_each = params.row_tiles == params.sequences;
    sequence = one_each ? index : sequence_of_tile(index);
    first_token = batch.first_token[sequence];
    cached = batch.cached[sequence];
    first_row = one_each ? 0 : (index - first_tile(sequence)) * kRows;
    const int added = batch.first_token[sequence + 1] - first_token;
    rows = min(kRows, added * params.group - first_row);
    shared_keys = Mask::shared_keys(params.mask, sequence, cached, added);
    key_begin = first_key(0);
    key_end = last_key(rows - 1) + 1;

    sink_steps =
        Mask::kHasSinkTokens ? min(ceil_div(params.mask.sink_tokens, kKeys), key_begin / kKeys) : 0;
    const int skipped_steps = key_begin / kKeys - sink_steps;
    const int steps = ceil_div(key_end, kKeys) - skipped_steps;
    const int useful_splits = (key_end - key_begin) / params.min_split_keys;
    splits = max(1, min(static_cast<int>(gridDim.y), useful_splits));
    first_step = skipped_steps + steps * blockIdx.y / splits;
    end_step = skipped_steps + steps * (blockIdx.y + 1) / splits;
  }

  __device__ bool is_idle() const { return rows <= 0 || blockIdx.y >= splits; }

  /// Such a tile has no step, and its rows are for `finish_keyless_tile`.
  __device__ bool is_keyless() const { return Config::kCross && key_end == 0; }

  __device__ int index(int row) const { return cached + (first_row + row) / params.group; }

  /// A row of the tile sees the keys from its first to its last. Neither falls as rows rise.
  __device__ int first_key(int row) const { return Mask::first_key(params.mask, index(row)); }
  __device__ int last_key(int row) const { return Mask::last_key(index(row), shared_keys); }

  __device__ bool is_behind(int key, int first) const {
    return Mask::is_behind(key, first, params.mask.sink_tokens);
  }

  /// The same for all of `count` keys.
  __device__ bool are_behind(int key, int count, int first) const {
    return Mask::precedes(key + count - 1, first) && !is_sink_token(key);
  }

  __device__ bool is_sink_token(int key) const {
    return Mask::kHasSinkTokens && key < params.mask.sink_tokens;
  }

  __device__ bool holds(int key) const { return !is_behind(key, key_begin) && key < key_end; }

  /// The same without the sink tokens, and so without a gap.
  __device__ bool run_holds(int key) const {
    return !Mask::precedes(key, key_begin) && key < key_end;
  }

  __device__ int first_key_of(int step) const {
    const int window_step = key_begin / kKeys;
    const bool of_sinks = Mask::kHasSinkTokens && step < window_step;
    return (of_sinks ? step - window_step + sink_steps : step) * kKeys;
  }

  /// Whether no row sees a key of this step, as far as is known without looking at each row.
  __device__ bool skips(int step) const {
    Query earliest = query(0);
    earliest.head = head * params.group;
    return Mask::template hides_all<kKeys>(params.mask, earliest, params.group, first_key_of(step));
  }

  /// The next that is not skipped, or else `end_step`.
  __device__ int step_after(int step) const {
    do {
      ++step;
    } while (step < end_step && skips(step));
    return step;
  }

  /// Rows past the tile's end get its last, so that the hooks stay within their tables.
  __device__ Query query(int row) const {
    const int own_row = first_row + min(row, rows - 1);
    return {.sequence = sequence,
            .cached = cached,
            .token = first_token + own_row / params.group,
            .index = cached + own_row / params.group,
            .head = head * params.group + own_row % params.group};
  }

  __device__ Score score(int row) const { return {params.score, query(row)}; }

  /// A row's head among the queries or the outputs.
  template <class T>
  __device__ T* head_in(const StridedRows& matrix, int row) const {
    const int token = first_token + (first_row + row) / params.group;
    const int query_head = head * params.group + (first_row + row) % params.group;
    return matrix.row<T>(token) + query_head * params.batch.head_size;
  }

  /// Where a key starts in the cache, in elements. Its page must have a key that the tile `holds`.
  __device__ i64 cache_offset(int key) const {
    return params.batch.offset(params.batch.slot(sequence, key), head);
  }

  /// The same in heads, of which no card has room for 2^31.
  __device__ int cache_row(int key) const {
    return static_cast<int>(params.batch.row(params.batch.slot(sequence, key), head));
  }

 private:
  /// Allowing each sequence one tile more than its share spares the host a table of tiles.
  __device__ int first_tile(int of_sequence) const {
    return params.batch.first_token[of_sequence] * params.group / kRows + of_sequence;
  }

  __device__ int sequence_of_tile(int index) const {
    int low = 0;
    int high = params.sequences - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_tile(middle) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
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

template <class T, class Tile>
__device__ inline void store_output(const Tile& tile, int row, int channel, PartialQuad result) {
  const AttentionParams& params = tile.params;
  if constexpr (Tile::kLearnedSinks) {
    constexpr float kLog2E = 1.44269504F;
    const float sink = __ldg(params.score.sinks + tile.query(row).head);
    result.merge({.softmax = {.largest = sink * kLog2E, .sum = 1}});
  }
  const bool saw_no_key = Tile::kMayWeighNothing && result.softmax.sum == 0;
  const float normaliser = saw_no_key ? 0.0F : __frcp_rn(result.softmax.sum);
  Vector<T, 4> rounded;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    rounded[index] = from_float<T>(result.sums[index] * normaliser);
  }

  T* const output = tile.template head_in<T>(params.output, row) + channel;
  const int remaining = params.batch.head_size - channel;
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

/// Shares out a tile's rows, four channels at a time, and calls `visit(row, channel)`.
template <int kThreads, int kChannels, class Tile, class Visit>
__device__ inline void for_each_quad(const Tile& tile, Visit visit) {
  constexpr int kRowQuads = kChannels / 4;
  for (int quad = threadIdx.x; quad < tile.rows * kRowQuads; quad += kThreads) {
    visit(quad / kRowQuads, quad % kRowQuads * 4);
  }
}

template <class T, int kThreads, int kChannels, class Tile>
__device__ inline void finish_keyless_tile(const Tile& tile) {
  for_each_quad<kThreads, kChannels>(
      tile, [&](int row, int channel) { store_output<T>(tile, row, channel, PartialQuad{}); });
}

/// Takes a block's results to the output. `results(take)` calls `take(row, channel, quad)` on this
/// thread's share of them. A tile that is split must be its block's only one.
template <class T, int kThreads, int kRows, int kChannels, class Tile, class Results>
__device__ inline void finish_tile(const Tile& tile, Results results) {
  if (tile.splits == 1) {
    results([&](int row, int channel, const PartialQuad& quad) {
      store_output<T>(tile, row, channel, quad);
    });
    return;
  }

  using OfBlocks = Partials<kRows, kChannels>;
  const OfBlocks of_blocks = {tile.params.partials +
                              blockIdx.x * gridDim.y * OfBlocks::kPartFloats};
  results([&](int row, int channel, const PartialQuad& quad) {
    of_blocks.quad(blockIdx.y, row, channel) = quad.sums;
    if (channel == 0) {
      of_blocks.softmax(blockIdx.y, row) = quad.softmax;
    }
  });
  if (arrives_last(tile.params.counters + blockIdx.x, tile.splits)) {
    for_each_quad<kThreads, kChannels>(tile, [&](int row, int channel) {
      store_output<T>(tile, row, channel, of_blocks.template merged<8>(tile.splits, row, channel));
    });
  }
}

/// The same, for `kParts` results that the block's warps have just put in shared memory.
template <class T, int kThreads, int kParts, class Tile, int kRows, int kChannels>
__device__ inline void merge_and_finish_tile(const Tile& tile,
                                             Partials<kRows, kChannels> of_warps) {
  __syncthreads();
  finish_tile<T, kThreads, kRows, kChannels>(tile, [&](auto take) {
    for_each_quad<kThreads, kChannels>(tile, [&](int row, int channel) {
      take(row, channel, of_warps.template merged<kParts>(kParts, row, channel));
    });
  });
}

}  // namespace narrowgauge::device
