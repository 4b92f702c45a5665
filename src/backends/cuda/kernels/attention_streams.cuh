#pragma once

#include "attention_band.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// How queries, keys and values reach the shared memory of `WgmmaAttention`.
namespace narrowgauge::device {

/// A thread's place in a ring of operands. A stage is columns of swizzled lines, each of which has
/// a line for every row.
template <int kStages, int kRows, int kLines>
class Stream : public Ring<kStages, 1> {
 public:
  static constexpr int kColumnBytes = kRows * kLineBytes;
  static constexpr int kStageBytes = kLines * kColumnBytes;

  /// Both are offsets into shared memory.
  __device__ Stream(int first_stage, int barriers)
      : Ring<kStages, 1>(shared_address(dynamic_shared_memory()) + barriers, 0),
        first_stage_(first_stage) {}

  __device__ u8* stage() const {
    return dynamic_shared_memory() + first_stage_ + this->index() * kStageBytes;
  }

  /// The 32 bytes of each row that start at `byte`.
  __device__ SharedOperand operand(int byte) const {
    return SharedOperand::at(stage()).advanced(byte / kLineBytes * kColumnBytes +
                                               byte % kLineBytes);
  }

  __device__ void release_and_advance() {
    this->release();
    this->advance();
  }

 private:
  int first_stage_;
};

template <class Config>
struct AttentionStreams {
  static constexpr WgmmaAttentionShape kShape = {.head_size = Config::kHeadSize,
                                                 .page_tokens = Config::kBoxKeys,
                                                 .busy_hooks = Config::kBusyHooks != 0};
  static constexpr int kRows = WgmmaAttentionShape::kRows;
  static constexpr int kKeys = kShape.keys();
  static constexpr int kLines = kShape.lines();
  static constexpr int kChannels = kShape.channels();

  using Tile = AttentionTile<Config, kRows, kKeys>;
  using Cache = Stream<WgmmaAttentionShape::kStages, kKeys, kLines>;

  /// By the whole block, before any other use.
  __device__ void initialize(int consumer_warps) const {
    queries.initialize(kQueryWarps, consumer_warps);
    keys.initialize(1, consumer_warps);
    values.initialize(1, consumer_warps);
  }

  /// By each warp of the producers' group.
  __device__ void fetch(const WgmmaAttentionParams& params, const Tile& tile, int warp) {
    if (warp < kQueryWarps) {
      copy_queries(tile);
    } else if (warp == kQueryWarps) {
      copy_cache(tile, params.keys, keys);
    } else {
      copy_cache(tile, params.values, values);
    }
  }

  static constexpr int kKeysOffset = kShape.keys_offset();
  static constexpr int kValuesOffset = kShape.values_offset();
  static constexpr int kBarriers = kShape.barriers_offset();
  static constexpr int kRingBarrierBytes = WgmmaAttentionShape::kRingBarrierBytes;

  Stream<kShape.query_stages(), kRows, kLines> queries{0, kBarriers};
  Cache keys{kKeysOffset, kBarriers + kRingBarrierBytes};
  Cache values{kValuesOffset, kBarriers + 2 * kRingBarrierBytes};

 private:
  static constexpr int kQueryWarps = 2;
  static constexpr int kBoxKeys = kShape.box_keys();

  /// The rows of a tile are no matrix that the copy engine could take.
  __device__ void copy_queries(const Tile& tile) {
    const Barrier filled = queries.wait_until_free();
    fetch_queries<typename Config::Element, kRows, Config::kHeadSize, kQueryWarps * kWarpSize>(
        tile, [stage = queries.stage()](int row, int piece) {
          return stage + (piece / 8 * kRows + row) * kLineBytes + (piece ^ row) % 8 * 16;
        });
    wait_for_all_copies();
    show_to_tensor_cores();
    __syncwarp();
    if (lane_index() == 0) {
      filled.arrive();
    }
    queries.advance();
  }

  /// A lane copies one box of each step, which lies within a page. In place of a box that the tile
  /// does not hold, whose page may not exist, it copies one that it does.
  static __device__ void copy_cache(const Tile& tile, const TensorMap& map, Cache& stream) {
    const int box = lane_index();
    for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
      const int own_key = tile.first_key_of(step) + box * kBoxKeys;
      const int key = min(tile.is_sink_token(own_key) ? own_key : max(own_key, tile.key_begin),
                          tile.key_end - 1);
      const int row = tile.cache_row(key / kBoxKeys * kBoxKeys);
      const Barrier filled = stream.wait_until_free();
      if (box == 0) {
        filled.arrive_expecting(Cache::kStageBytes);
      }
      __syncwarp();
      if (box < kKeys / kBoxKeys) {
#pragma unroll
        for (int line = 0; line < kLines; ++line) {
          const u8* lines =
              stream.stage() + line * Cache::kColumnBytes + box * kBoxKeys * kLineBytes;
          copy_box(shared_address(lines), map, {.row = row, .column_byte = line * kLineBytes},
                   filled);
        }
      }
      stream.advance();
    }
  }
};

}  // namespace narrowgauge::device
