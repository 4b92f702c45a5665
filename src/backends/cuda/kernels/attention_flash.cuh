#pragma once

#include "attention_band.cuh"

namespace narrowgauge::device {

/// Attention on tensor cores. Keys and values stream through a ring in shared memory; scores never
/// leave registers, because a fragment of sums has the layout of the next product's left operand.
template <class Config>
class FlashAttention {
 public:
  using Params = AttentionParams;
  static constexpr int kThreads = FlashShape::kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 2;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const Tile tile(params);
    if (tile.is_idle()) {
      return;
    }
    if (tile.is_keyless()) {
      finish_keyless_tile<T, kThreads, kSize>(tile);
    } else {
      FlashAttention(tile).attend();
    }
  }

 private:
  using T = typename Config::Element;
  static constexpr FlashShape kShape = {.head_size = Config::kHeadSize,
                                        .key_warps = Config::kKeyWarps,
                                        .warp_rows = Config::kWarpRows,
                                        .keys = Config::kKeys,
                                        .stages = Config::kStages};
  static constexpr int kSize = kShape.head_size;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr int kKeyWarps = kShape.key_warps;
  static constexpr int kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kBands = kShape.warp_rows / 16;
  static constexpr int kRowBytes = kShape.row_bytes();
  /// A piece is 16 bytes, or 8 elements.
  static constexpr int kRowPieces = kSize / 8;

  using Tile = AttentionTile<Config, kRows, kKeys>;
  using Mask = typename Tile::Mask;
  using Softmax = Band<Tile>;
  using Scores = float[kBands][kWarpKeys / 2];

  __device__ explicit FlashAttention(const Tile& tile) : tile_(tile) {}

  __device__ void attend() {
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) {
      fetch_step(tile_.first_step + ahead);
      if (ahead == 0) {
        fetch_queries<T, kRows, kSize, kThreads>(tile_, [](int row, int piece) {
          return dynamic_shared_memory() + row * kRowBytes + piece * 16;
        });
      }
      close_copy_group();
    }

    const int warp_last_row = min(warp_row_ + kShape.warp_rows, tile_.rows) - 1;
    const int warp_first_key = tile_.first_key(warp_row_);
    const int warp_last_key = tile_.last_key(warp_last_row);
    const typename Softmax::CommonKeys common_keys(tile_, warp_row_, warp_last_row);
    for (int step = tile_.first_step; step < tile_.end_step; ++step) {
      wait_for_copy_groups<kStages - 2>();
      // This step's stage is now full, and every warp has left the previous step's.
      __syncthreads();
      fetch_step(step + kStages - 1);
      close_copy_group();

      const int first_key = tile_.first_key_of(step) + key_part_ * kWarpKeys;
      if (warp_row_ >= tile_.rows || first_key > warp_last_key ||
          tile_.are_behind(first_key, kWarpKeys, warp_first_key) || tile_.skips(step)) {
        continue;
      }
      const u32 keys = stage_address(step) + key_part_ * kWarpKeys * kRowBytes;
      Scores scores = {};
      multiply_keys(keys, scores);
      weigh(scores, first_key, !common_keys.hold(first_key, kWarpKeys));
      multiply_values(keys + kKeys * kRowBytes, scores);
    }
    finish();
  }

  /// Shared memory holds the queries, then the keys and the values of each stage.
  __device__ u32 stage_address(int step) const {
    return shared_ + (kRows + step % kStages * 2 * kKeys) * kRowBytes;
  }

  /// Each warp copies a run of at most 16 keys, which therefore lie together in one page. Those
  /// that no row sees become zero: a weight of zero would not cancel a NaN among the values.
  __device__ void fetch_step(int step) const {
    constexpr int kRunKeys = kKeys / FlashShape::kWarps;
    constexpr int kRunPieces = kRunKeys * kRowPieces;
    static_assert(16 % kRunKeys == 0);
    if (step >= tile_.end_step || tile_.skips(step)) {
      return;
    }
    const int first_key = tile_.first_key_of(step) + warp_ * kRunKeys;
    const int present = tile_.key_end - first_key;
    const int passed = tile_.key_begin - first_key;
    const int sinks = tile_.params.mask.sink_tokens - first_key;
    const bool reads =
        present > 0 && (!Mask::precedes(kRunKeys - 1, passed) || tile_.is_sink_token(first_key));
    const i64 offset = reads ? tile_.cache_offset(first_key) : 0;
    const T* const keys = static_cast<const T*>(tile_.params.batch.keys) + offset;
    const T* const values = static_cast<const T*>(tile_.params.batch.values) + offset;
    const u32 run = stage_address(step) + warp_ * kRunKeys * kRowBytes;
    // Two bands leave no registers for the addresses that unrolling would keep.
    constexpr int kUnrolled = kBands == 1 ? kRunPieces : 1;
#pragma unroll kUnrolled
    for (int first_piece = 0; first_piece < kRunPieces; first_piece += kWarpSize) {
      const u32 piece = first_piece + static_cast<u32>(lane_);
      if (piece >= kRunPieces) {
        break;
      }
      const int key = piece / kRowPieces;
      const u32 destination = run + key * kRowBytes + piece % kRowPieces * 16;
      const bool wanted = key < present && !Mask::is_behind(key, passed, sinks);
      copy_or_zero_async(destination, keys + piece * 8, wanted);
      copy_or_zero_async(destination + kKeys * kRowBytes, values + piece * 8, wanted);
    }
  }

  /// This lane's row for loading 16 x 16 elements as four matrices, going down first.
  __device__ u32 downward_offset() const {
    return lane_ % 16 * kRowBytes + lane_ / 16 * 16;
  }

  /// The same, going across first.
  __device__ u32 across_offset() const {
    return (lane_ / 16 * 8 + lane_ % 8) * kRowBytes + lane_ / 8 % 2 * 16;
  }

  __device__ void multiply_keys(u32 keys, Scores& scores) const {
    const u32 queries = shared_ + warp_row_ * kRowBytes + downward_offset();
#pragma unroll
    for (int channel = 0; channel < kSize; channel += 16) {
      Words query[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        query[band] = load_matrices(queries + band * 16 * kRowBytes + channel * 2);
      }
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        const Words words = load_matrices(keys + across_offset() + key * kRowBytes + channel * 2);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<T>(&scores[band][key / 2], query[band], words[0], words[1]);
          mma<T>(&scores[band][key / 2 + 4], query[band], words[2], words[3]);
        }
      }
    }
  }

  /// Turns dot products into weights.
  __device__ void weigh(Scores& scores, int first_key, bool masks) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Softmax::score(tile_, warp_row_ + band * 16, first_key, scores[band]);
    }
    if (masks) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Softmax::mask(tile_, warp_row_ + band * 16, first_key, scores[band]);
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Softmax::rescale(sums_[band], softmax_[band].exponentiate(tile_, scores[band]));
    }
  }

  __device__ void multiply_values(u32 values, const Scores& weights) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Words packed[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        packed[band] = Softmax::template operand<T>(weights[band], key);
      }
#pragma unroll
      for (int channel = 0; channel < kSize; channel += 16) {
        const Words words =
            load_matrices_transposed(values + downward_offset() + key * kRowBytes + channel * 2);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<T>(&sums_[band][channel / 2], packed[band], words[0], words[1]);
          mma<T>(&sums_[band][channel / 2 + 4], packed[band], words[2], words[3]);
        }
      }
    }
  }

  __device__ void finish() {
    // The results take the place of the operands. No copy is in flight: the last groups are empty.
    __syncthreads();
    const Partials<kRows, kSize> of_warps = {reinterpret_cast<float*>(dynamic_shared_memory())};
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmax_[band].deposit(sums_[band], of_warps, key_part_, warp_row_ + band * 16);
    }
    merge_and_finish_tile<T, kThreads, kKeyWarps>(tile_, of_warps);
  }

  const Tile& tile_;
  const u32 shared_ = shared_address(dynamic_shared_memory());
  const int lane_ = lane_index();
  const int warp_ = warp_index();
  const int key_part_ = warp_ % kKeyWarps;
  const int warp_row_ = warp_ / kKeyWarps * kShape.warp_rows;

  float sums_[kBands][kSize / 2] = {};
  Softmax softmax_[kBands];
};

}  // namespace narrowgauge::device
