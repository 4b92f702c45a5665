#pragma once

#include "attention_latent_params.h"
#include "attention_streams.cuh"

// What passes through the shared memory of `LatentAttention`.
namespace narrowgauge::device {

/// Passes registers from each thread of one warp group to the same thread of other groups.
class HandOver {
 public:
  /// Both are offsets into shared memory.
  __device__ HandOver(int buffer, int barriers)
      : ring_(shared_address(dynamic_shared_memory()) + barriers, 0), buffer_(buffer) {}

  /// By the whole block, before any other use.
  __device__ void initialize(int receiving_warps) const {
    ring_.initialize(kGroupWarps, receiving_warps);
  }

  template <class... Items>
  __device__ void send(const Items&... items) {
    const Barrier filled = ring_.wait_until_free();
    int offset = buffer_;
    ((next_place<Items>(offset) = items), ...);
    __syncwarp();
    if (lane_index() == 0) {
      filled.arrive();
    }
    ring_.advance();
  }

  template <class... Items>
  __device__ void receive(Items&... items) {
    ring_.wait_until_filled();
    int offset = buffer_;
    ((items = next_place<Items>(offset)), ...);
    __syncwarp();
    ring_.release();
    ring_.advance();
  }

 private:
  /// The threads' copies of an item lie side by side, which suits the banks up to 16 bytes.
  template <class Item>
  static __device__ Item& next_place(int& offset) {
    static_assert(sizeof(Item) <= sizeof(Words));
    Item* const copies = reinterpret_cast<Item*>(dynamic_shared_memory() + offset);
    offset += kGroupThreads * sizeof(Item);
    return copies[threadIdx.x % kGroupThreads];
  }

  Ring<1, 1> ring_;
  int buffer_;
};

template <class Config>
struct LatentStreams {
  using T = typename Config::Element;
  using Cache = CacheHook<Config>;

  static constexpr LatentAttentionShape kShape = {Config::kHeadSize, Config::kValueSize};
  static constexpr int kRows = LatentAttentionShape::kRows;
  static constexpr int kKeys = LatentAttentionShape::kKeys;
  static constexpr int kLines = kShape.lines();

  using Tile = AttentionTile<Config, kRows, kKeys>;
  using Keys = Stream<kShape.stages(), kKeys, kLines>;
  using Queries = Stream<1, kRows, kLines>;

  /// A tensor map needs only one warp.
  static constexpr int kFetchingWarps = Cache::kCoded ? kGroupWarps : 1;

  /// By the whole block, before any other use.
  __device__ void initialize(int summing_warps) const {
    keys.initialize(kFetchingWarps, summing_warps);
    weights.initialize(summing_warps);
  }

  /// By each fetching warp.
  __device__ void fetch_keys(const LatentAttentionParams& params, const Tile& tile) {
    if constexpr (Cache::kCoded) {
      for (int step = tile.first_step; step < tile.end_step;) {
        const int first_key = tile.first_key_of(step);
        step = tile.step_after(step);
        prefetch_codes(tile, step);
        widen_keys(tile, first_key);
      }
    } else {
      copy_cache<Config::kBoxKeys>(tile, params.keys, keys);
    }
  }

  /// By the one group that reads them, so their barriers go unused.
  __device__ void copy_queries(const Tile& tile, int group) const {
    synchronize_group(group);
    fetch_queries<T, kRows, Config::kHeadSize, kGroupThreads>(
        tile, [stage = queries.stage()](int row, int piece) {
          return stage + Queries::piece_offset(row, piece);
        });
    wait_for_all_copies();
    show_to_tensor_cores();
    synchronize_group(group);
  }

  /// Of the step that `keys` is at, as are the scales. `first_channel` starts a line.
  __device__ SharedOperand values(u32 first_channel) const {
    const u32 line = first_channel / LatentAttentionShape::kLineChannels;
    return keys.operand(0).advanced(line * Keys::kColumnBytes).across(Keys::kColumnBytes);
  }

  __device__ float* scales() const {
    return reinterpret_cast<float*>(dynamic_shared_memory() + kScalesOffset) + keys.index() * kKeys;
  }

  static constexpr int kKeysOffset = kShape.keys_offset();
  static constexpr int kHandOverOffset = kShape.hand_over_offset();
  static constexpr int kScalesOffset = kShape.scales_offset();
  static constexpr int kKeyBarriers = kShape.key_barriers_offset();
  static constexpr int kHandOverBarriers = kShape.hand_over_barriers_offset();

  const Queries queries{0, 0};
  Keys keys{kKeysOffset, kKeyBarriers};
  HandOver weights{kHandOverOffset, kHandOverBarriers};

 private:
  static __device__ const u8* codes_of(const Tile& tile, i64 row) {
    return static_cast<const u8*>(tile.params.batch.keys) + row * Config::kHeadSize;
  }

  /// Shared memory has no room for codes and registers only for half a step's, so L2 holds the rest
  /// of those that are on their way.
  static __device__ void prefetch_codes(const Tile& tile, int step) {
    constexpr int kBoxKeys = Config::kBoxKeys;
    const int box = threadIdx.x % kGroupThreads;
    if (step < tile.end_step && box < kKeys / kBoxKeys) {
      prefetch_bulk_to_l2(codes_of(tile, box_row<kBoxKeys>(tile, step, box)),
                          kBoxKeys * Config::kHeadSize);
    }
  }

  /// Four lanes share a key and take 16 codes of each line. What the tile does not hold becomes
  /// zero: a weight of zero would not cancel a NaN.
  __device__ void widen_keys(const Tile& tile, int first_key) {
    constexpr int kRoundKeys = kGroupThreads / 4;
    const int quarter = lane_index() % 4;
    Barrier filled;
#pragma unroll 1
    for (int key = threadIdx.x % kGroupThreads / 4; key < kKeys; key += kRoundKeys) {
      const bool held = tile.holds(first_key + key);
      const i64 row = held ? tile.cache_row(first_key + key) : 0;
      Words codes[kLines];
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int channel = line * LatentAttentionShape::kLineChannels + quarter * 16;
        const bool exists = held && channel < Config::kHeadSize;
        codes[line] = exists ? load_streaming(codes_of(tile, row) + channel) : Words{};
      }
      const float scale = Cache::kTokenScales ? load_if(held, tile.params.key_scales + row) : 0;

      filled = keys.wait_until_free();
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        store_widened<T, typename Cache::Element, Keys>(keys.stage() + line * Keys::kColumnBytes,
                                                        key, quarter, codes[line]);
      }
      if (Cache::kTokenScales && quarter == 0) {
        scales()[key] = scale;
      }
    }
    keys.publish_and_advance(filled);
  }
};

}  // namespace narrowgauge::device
