#pragma once

#include "attention_band.cuh"
#include "attention_widening.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// How queries, keys and values reach the shared memory of `WgmmaAttention`.
namespace narrowgauge::device {

/// By a whole warp. Without the shuffle, the assembler may read it anew from a slow register at
/// every barrier.
__device__ inline u32 shared_memory_start() {
  return __shfl_sync(kWholeWarp, shared_address(dynamic_shared_memory()), 0);
}

/// A thread's place in a ring of operands. A stage is columns of swizzled lines, each of which has
/// a line for every row.
template <int kStages, int kStageRows, int kRowLines>
class Stream : public Ring<kStages, 1> {
 public:
  static constexpr int kRows = kStageRows;
  static constexpr int kLines = kRowLines;
  static constexpr int kColumnBytes = kRows * kLineBytes;
  static constexpr int kStageBytes = kLines * kColumnBytes;

  /// By a whole warp. Both are offsets into shared memory.
  __device__ Stream(int first_stage, int barriers)
      : Ring<kStages, 1>(shared_memory_start() + barriers, 0), first_stage_(first_stage) {}

  __device__ u8* stage() const {
    return dynamic_shared_memory() + first_stage_ + this->index() * kStageBytes;
  }

  /// The 32 bytes of each row that start at `byte`.
  __device__ SharedOperand operand(int byte) const {
    return SharedOperand::at(stage()).advanced(byte / kLineBytes * kColumnBytes +
                                               byte % kLineBytes);
  }

  /// Where a row's 16-byte pieces lie in a stage.
  static __device__ int piece_offset(int row, int piece) {
    return (piece / 8 * kRows + row) * kLineBytes + (piece ^ row) % 8 * 16;
  }

  /// For a whole producer warp, once its own writes have landed.
  __device__ void publish_and_advance(Barrier filled) {
    show_to_tensor_cores();
    __syncwarp();
    if (lane_index() == 0) {
      filled.arrive();
    }
    this->advance();
  }

  __device__ void release_and_advance() {
    this->release();
    this->advance();
  }

 private:
  int first_stage_;
};

/// Where a box of a step's keys starts in the cache. It lies within a page. For a box that the tile
/// does not hold, whose page may not exist, one stands in that it does.
template <int kBoxKeys, class Tile>
__device__ inline int box_row(const Tile& tile, int step, int box) {
  const int own_key = tile.first_key_of(step) + box * kBoxKeys;
  const int key =
      min(tile.is_sink_token(own_key) ? own_key : max(own_key, tile.key_begin), tile.key_end - 1);
  return static_cast<int>(tile.cache_row(key / kBoxKeys * kBoxKeys));
}

/// Fills a `Stream` with a tile's keys or values. Each lane of a warp copies one box of each step.
/// `copy_also(step, filled)` may start more copies.
template <int kBoxKeys, class Tile, class Target, class CopyAlso>
__device__ inline void copy_cache(const Tile& tile, const TensorMap& map, Target& stream,
                                  CopyAlso copy_also) {
  const int box = lane_index();
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
    const int row = box_row<kBoxKeys>(tile, step, box);
    const Barrier filled = stream.wait_until_free();
    if (box == 0) {
      filled.arrive_expecting(Target::kStageBytes);
    }
    __syncwarp();
    if (box < Target::kRows / kBoxKeys) {
#pragma unroll
      for (int line = 0; line < Target::kLines; ++line) {
        const u8* lines =
            stream.stage() + line * Target::kColumnBytes + box * kBoxKeys * kLineBytes;
        copy_box(shared_address(lines), map, {.row = row, .column_byte = line * kLineBytes},
                 filled);
      }
    }
    copy_also(step, filled);
    stream.advance();
  }
}

template <int kBoxKeys, class Tile, class Target>
__device__ inline void copy_cache(const Tile& tile, const TensorMap& map, Target& stream) {
  copy_cache<kBoxKeys>(tile, map, stream, [](int /*step*/, Barrier /*filled*/) {});
}

/// A warp group makes zero what `copy_cache` has brought but the tile does not hold: a weight of
/// zero would not cancel a NaN.
template <class Tile, class Target>
__device__ inline void clear_other_rows(const Tile& tile, int first_key, const Target& stream,
                                        int group) {
  if (tile.run_holds(first_key) && tile.run_holds(first_key + Target::kRows - 1)) {
    return;
  }
  constexpr int kPieces = Target::kStageBytes / sizeof(Words);
  Words* const pieces = reinterpret_cast<Words*>(stream.stage());
  for (int piece = threadIdx.x % kGroupThreads; piece < kPieces; piece += kGroupThreads) {
    if (!tile.holds(first_key + piece / 8 % Target::kRows)) {
      pieces[piece] = {};
    }
  }
  show_to_tensor_cores();
  synchronize_group(group);
}

template <class Config>
struct AttentionStreams {
  using T = typename Config::Element;
  using Cache = CacheHook<Config>;

  static constexpr WgmmaAttentionShape kShape = {.cache = Cache::shape(),
                                                 .keys = Config::kKeys,
                                                 .query_stages = Config::kQueryStages,
                                                 .fp8 = Config::kRoundsToFp8};
  static constexpr int kRows = WgmmaAttentionShape::kRows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kChannels = kShape.channels();

  using Tile = AttentionTile<Config, kRows, kKeys>;
  using Keys = Stream<WgmmaAttentionShape::kStages, kKeys, kShape.key_lines()>;
  using Values = Select<kShape.fp8, Stream<WgmmaAttentionShape::kStages, kChannels, 1>,
                        Stream<WgmmaAttentionShape::kStages, kKeys, kShape.value_lines()>>;

  /// By the whole block, before any other use.
  __device__ void initialize(int consumer_warps) const {
    constexpr int kCacheWarps = Cache::kCoded ? kWideningWarps : 1;
    queries.initialize(kQueryWarps, consumer_warps);
    keys.initialize(kCacheWarps, consumer_warps);
    values.initialize(kCacheWarps, consumer_warps);
  }

  /// By each warp of the producers' group.
  __device__ void fetch(const WgmmaAttentionParams& params, const Tile& tile, int warp) {
    if constexpr (Cache::kCoded) {
      if (warp < kQueryWarps) {
        copy_queries(tile);
        widen_values(tile);
      } else {
        widen_keys(tile);
      }
    } else if (warp < kQueryWarps) {
      copy_queries(tile);
    } else if (warp == kQueryWarps) {
      copy_cache<kBoxKeys>(tile, params.keys, keys);
    } else {
      copy_cache<kBoxKeys>(tile, params.values, values);
    }
  }

  /// Of the step that `keys` is at.
  __device__ TokenScales scales() const {
    const float* const first = reinterpret_cast<float*>(dynamic_shared_memory() + kScalesOffset) +
                               keys.long_index() * 2 * kKeys;
    return {.keys = first, .values = first + kKeys};
  }

  static constexpr int kKeysOffset = kShape.keys_offset();
  static constexpr int kValuesOffset = kShape.values_offset();
  static constexpr int kScalesOffset = kShape.scales_offset();
  static constexpr int kBarriers = kShape.barriers_offset();
  static constexpr int kRingBarrierBytes = WgmmaAttentionShape::kRingBarrierBytes;

  Stream<kShape.query_stages, kRows, kShape.query_lines()> queries{0, kBarriers};
  Keys keys{kKeysOffset, kBarriers + kRingBarrierBytes};
  Values values{kValuesOffset, kBarriers + 2 * kRingBarrierBytes};

 protected:
  static constexpr int kQueryWarps = 2;
  static constexpr int kBoxKeys = Config::kBoxKeys;

  /// The rows of a tile are no matrix that the copy engine could take.
  __device__ void copy_queries(const Tile& tile) {
    const Barrier filled = queries.wait_until_free();
    fetch_queries<T, kRows, Config::kHeadSize, kQueryWarps * kWarpSize>(
        tile, [stage = queries.stage()](int row, int piece) {
          return stage + decltype(queries)::piece_offset(row, piece);
        });
    wait_for_all_copies();
    queries.publish_and_advance(filled);
  }

 private:
  /// The scales of both come with the keys.
  __device__ void widen_keys(const Tile& tile) {
    using Widening = CodeWidening<T, Config::kHeadSize, kKeys, Keys, Tile>;
    constexpr int kCodesOffset = kShape.key_codes_offset();
    const typename Widening::Source source = {tile.params.batch.keys, Config::kHeadSize};
    Widening(source, kCodesOffset).fill(tile, keys, [&](int key, int row, bool held) {
      if (Cache::kTokenScales && lane_index() % 4 < 2) {
        const bool of_key = lane_index() % 4 == 0;
        const float* const from = of_key ? tile.params.key_scales : tile.params.value_scales;
        const float* const to = of_key ? scales().keys : scales().values;
        copy_word_or_zero_async(shared_address(to + key), from + row, held);
      }
    });
  }

  __device__ void widen_values(const Tile& tile) {
    using Widening = CodeWidening<typename Cache::Weight, Config::kValueSize, kKeys, Values, Tile>;
    constexpr int kCodesOffset = kShape.value_codes_offset();
    const typename Widening::Source source = {
        tile.params.batch.values, Cache::kLatent ? Config::kHeadSize : Config::kValueSize};
    Widening(source, kCodesOffset).fill(tile, values, [](int, int, bool) {});
  }
};

}  // namespace narrowgauge::device
