#pragma once

#include "attention_variant.cuh"
#include "softmax.cuh"
#include "threads.cuh"

// Which work a block of an attention kernel has.
//
// For one key/value head, a sequence's queries form rows, token by token and within a token head by
// head, so that a group's heads read the cache once. A block takes a tile of those rows. If there
// are too few tiles to fill the GPU, several blocks split a tile's keys, and the last one to finish
// merges their results.
namespace narrowgauge::device {

/// Where the blocks that split a tile meet: at a counter, and in a run of partial results.
struct Meeting {
  int counter;
  int first_part;
  /// This block's, within the run.
  int part;
};

/// `kKeys` keys make one step.
template <class Config, int kRows, int kKeys>
struct AttentionTile {
  using Score = ScoreHook<Config>;
  using Mask = MaskHook<Config>;
  using Cache = CacheHook<Config>;
  static constexpr int kStepKeys = kKeys;
  /// Query heads per key/value head. As a constant, it spares each tile many divisions.
  static constexpr int kGroup = Config::kGroup;
  static constexpr bool kLearnedSinks = Config::kLearnedSinks;
  static constexpr bool kWritesLogSums = Config::kWritesLogSums;
  static constexpr bool kMergesLogSums = Config::kMergesLogSums;
  /// A table of biases can hide keys too, with minus infinity.
  static constexpr bool kMayWeighNothing = Mask::kMayHideAll || Score::kGathers;

  const AttentionParams& params;
  int head;
  int sequence;
  int first_token;
  int cached;
  int added;
  /// Within the sequence.
  int first_row;
  /// Zero or less if the block has nothing to do.
  int rows;
  /// See `MaskHook::shared_keys`.
  int shared_keys;
  /// Sink tokens aside, no row sees a key outside these, and the cache may hold anything there.
  int key_begin;
  int key_end;
  int splits = 1;
  Meeting meeting = {};
  /// Steps of sink tokens alone are numbered as if they came just before that of `key_begin`.
  int sink_steps;
  int first_step;
  int end_step;
  /// Of the head, if it has one for all its tokens.
  float key_scale;

  /// Of a column of the grid.
  static __device__ TilePlace place_of(const AttentionParams& params, u32 number) {
    const int head = number % params.batch.key_value_heads;
    // Late rows see the most keys, so they start first.
    const int index = params.row_tiles - 1 - number / params.batch.key_value_heads;
    if (params.row_tiles == params.sequences) {
      return {.sequence = index, .row_tile = 0, .head = head};
    }
    const int sequence = sequence_of_tile(params, index);
    return {.sequence = sequence, .row_tile = index - first_tile(params, sequence), .head = head};
  }

  /// With all of its steps.
  __device__ AttentionTile(const AttentionParams& params, TilePlace place)
      : params(params), head(place.head), sequence(place.sequence) {
    const PagedBatch& batch = params.batch;
    first_token = batch.first_token[sequence];
    cached = batch.cached[sequence];
    first_row = place.row_tile * kRows;
    added = batch.first_token[sequence + 1] - first_token;
    rows = min(kRows, added * kGroup - first_row);
    shared_keys = Mask::shared_keys(params.mask, sequence, cached, added);
    key_begin = first_key(0);
    key_end = last_key(rows - 1) + 1;

    sink_steps =
        Mask::kHasSinkTokens ? min(ceil_div(params.mask.sink_tokens, kKeys), key_begin / kKeys) : 0;
    first_step = key_begin / kKeys - sink_steps;
    end_step = ceil_div(key_end, kKeys);
    key_scale = Cache::kStaticScales ? params.key_scales[head] : 1;
  }

  /// With the steps that fall to this block.
  __device__ explicit AttentionTile(const AttentionParams& params)
      : AttentionTile(params, place_of(params, blockIdx.x)) {
    split_by_grid();
  }

  /// Keeps only the steps that fall to this block's row of the grid.
  __device__ void split_by_grid() {
    if (gridDim.y == 1) {
      return;
    }
    const int useful_splits = (key_end - key_begin) / params.min_split_keys;
    const int most_splits = max(1, min(static_cast<int>(gridDim.y), useful_splits));
    // More parts than the longest of them calls for would only lengthen the merge.
    const int part_steps = max(ceil_div(steps(), most_splits), 1);
    splits = max(ceil_div(steps(), part_steps), 1);
    meeting = {.counter = static_cast<int>(blockIdx.x),
               .first_part = static_cast<int>(blockIdx.x * gridDim.y),
               .part = static_cast<int>(blockIdx.y)};
    first_step += part_steps * meeting.part;
    end_step = min(end_step, first_step + part_steps);
  }

  __device__ int steps() const { return end_step - first_step; }

  __device__ bool is_idle() const { return rows <= 0 || meeting.part >= splits; }

  /// Such a tile has no step, and its rows are for `finish_keyless_tile`.
  __device__ bool is_keyless() const { return Config::kCross && key_end == 0; }

  __device__ int index(int row) const { return cached + (first_row + row) / kGroup; }

  /// A row of the tile sees the keys from its first to its last. Neither falls as rows rise.
  __device__ int first_key(int row) const {
    return Mask::first_key(params.mask, Mask::kPatternsWindow ? cached : index(row));
  }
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
    earliest.index = Config::kCustomNewKeys ? cached : earliest.index;
    earliest.head = head * kGroup;
    return Mask::template hides_all<kKeys>(params.mask, earliest, kGroup, first_key_of(step));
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
            .token = first_token + own_row / kGroup,
            .index = places().of(cached + own_row / kGroup),
            .head = head * kGroup + own_row % kGroup};
  }

  __device__ Places<Config> places() const {
    return {.depths = params.mask.depths + first_token, .cached = cached, .added = added};
  }

  __device__ Score score(int row) const { return {params.score, query(row), places(), key_scale}; }

  /// Turns what `score` gives into the softmax's exponents.
  __device__ float exponent_scale() const {
    const float scale = params.score.exponent_scale;
    return Cache::kStaticScales && !Score::kScalesKeys ? scale * key_scale : scale;
  }

  /// See `MaskHook::pattern`.
  __device__ u32 pattern(const Query& query, int first_key) const {
    return Mask::pattern(params.mask, query, places(), first_key);
  }

  template <class T>
  __device__ const T* query_of(int row) const {
    return head_in<T>(params.queries, row, params.batch.head_size);
  }

  template <class T>
  __device__ T* output_of(int row) const {
    return head_in<T>(params.output, row, params.value_size);
  }

  __device__ float& log_sum_of(int row) const {
    const Query own = query(row);
    return params.log_sums[i64{own.token} * params.batch.key_value_heads * kGroup + own.head];
  }

  /// A key's number in the cache, and that of its value and scales. No card has room for 2^31. Its
  /// page must have a key that the tile `holds`.
  __device__ i64 cache_row(int key) const {
    return params.batch.row(params.batch.slot(sequence, key), head);
  }

 private:
  template <class T>
  __device__ T* head_in(const StridedRows& matrix, int row, int size) const {
    const int token = first_token + (first_row + row) / kGroup;
    const int query_head = head * kGroup + (first_row + row) % kGroup;
    return matrix.row<T>(token) + query_head * size;
  }

  /// Allowing each sequence one tile more than its share spares the host a table of tiles.
  static __device__ int first_tile(const AttentionParams& params, int sequence) {
    return params.batch.first_token[sequence] * kGroup / kRows + sequence;
  }

  static __device__ int sequence_of_tile(const AttentionParams& params, int index) {
    int low = 0;
    int high = params.sequences - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_tile(params, middle) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace narrowgauge::device
