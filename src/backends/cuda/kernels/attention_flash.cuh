#pragma once

#include "attention_line.cuh"
#include "attention_stages.cuh"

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
    if constexpr (Config::kBalances) {
      Share<Tile>(params).for_each_piece([](const Tile& tile) {
        work_on(tile);
        // The next piece's operands take the place of these results.
        __syncthreads();
      });
    } else if (const Tile tile(params); !tile.is_idle()) {
      work_on(tile);
    }
  }

 private:
  using T = typename Config::Element;
  using Stages = FlashStages<Config>;
  using Tile = typename Stages::Tile;
  using Weight = typename Tile::Cache::Weight;
  using Softmax = Band<Tile>;

  static constexpr FlashShape kShape = Stages::kShape;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kRows = kShape.rows();
  static constexpr int kStages = kShape.stages;
  static constexpr int kKeyWarps = kShape.key_warps;
  static constexpr int kValueWarps = kShape.value_warps;
  static constexpr int kWarpKeys = kShape.keys / kKeyWarps;
  static constexpr int kWarpChannels = kValueSize / kValueWarps;
  static constexpr int kBands = kShape.warp_rows / 16;

  using Keys = typename Stages::Keys;
  using Scores = float[kBands][kWarpKeys / 2];

  static __device__ void work_on(const Tile& tile) {
    if (tile.is_keyless()) {
      finish_keyless_tile<T, kThreads, kValueSize>(tile);
    } else {
      FlashAttention(tile).attend();
    }
  }

  __device__ explicit FlashAttention(const Tile& tile) : tile_(tile) {}

  __device__ void attend() {
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) {
      stages_.fetch_step(tile_, tile_.first_step + ahead, warp_);
      if (ahead == 0) {
        stages_.fetch_queries(tile_);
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
      stages_.fetch_step(tile_, step + kStages - 1, warp_);
      close_copy_group();

      const int first_key = tile_.first_key_of(step) + key_part_ * kWarpKeys;
      if (warp_row_ >= tile_.rows || first_key > warp_last_key ||
          tile_.are_behind(first_key, kWarpKeys, warp_first_key) || tile_.skips(step)) {
        continue;
      }
      const Keys keys = Stages::keys_of(step, key_part_ * kWarpKeys);
      Scores scores = {};
      multiply_keys(keys, scores);
      weigh(scores, first_key, !common_keys.hold(first_key, kWarpKeys), Stages::scales(keys));
      multiply_values(keys, scores);
    }
    finish();
  }

  __device__ void multiply_keys(Keys keys, Scores& scores) const {
#pragma unroll
    for (int channel = 0; channel < Config::kHeadSize; channel += 16) {
      Words query[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        query[band] = stages_.queries(warp_row_ + band * 16, channel);
      }
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        const Words words = stages_.keys(keys, key, channel);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<T>(&scores[band][key / 2], query[band], words[0], words[1]);
          mma<T>(&scores[band][key / 2 + 4], query[band], words[2], words[3]);
        }
      }
    }
  }

  /// Turns dot products into weights.
  __device__ void weigh(Scores& scores, int first_key, bool masks, TokenScales scales) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Softmax::score(tile_, warp_row_ + band * 16, first_key, scores[band], scales);
    }
    if (masks) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Softmax::mask(tile_, warp_row_ + band * 16, first_key, scores[band]);
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Softmax::rescale(sums_[band], softmax_[band].exponentiate(tile_, scores[band], scales));
    }
  }

  __device__ void multiply_values(Keys keys, const Scores& weights) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Words packed[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        packed[band] = Softmax::template operand<Weight>(weights[band], key);
      }
#pragma unroll
      for (int channel = 0; channel < kWarpChannels; channel += 16) {
        const Words words = stages_.values(keys, key, warp_channel_ + channel);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          mma<Weight>(&sums_[band][channel / 2], packed[band], words[0], words[1]);
          mma<Weight>(&sums_[band][channel / 2 + 4], packed[band], words[2], words[3]);
        }
      }
    }
  }

  __device__ void finish() {
    // The results take the place of the operands. No copy is in flight: the last groups are empty.
    __syncthreads();
    const Partials<kRows, kValueSize> of_warps = {
        reinterpret_cast<float*>(dynamic_shared_memory())};
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmax_[band].template deposit<Tile::Cache::kCoded>(
          sums_[band], of_warps,
          {.part = key_part_, .row = warp_row_ + band * 16, .channel = warp_channel_});
    }
    merge_and_finish_tile<T, kThreads, kKeyWarps>(tile_, of_warps);
  }

  const Tile& tile_;
  const Stages stages_;
  const int warp_ = warp_index();
  const int key_part_ = warp_ % kKeyWarps;
  const int warp_channel_ = warp_ / kKeyWarps % kValueWarps * kWarpChannels;
  const int warp_row_ = warp_ / (kKeyWarps * kValueWarps) * kShape.warp_rows;

  float sums_[kBands][kWarpChannels / 2] = {};
  Softmax softmax_[kBands];
};

}  // namespace narrowgauge::device
