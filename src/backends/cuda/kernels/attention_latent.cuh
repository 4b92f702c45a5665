#pragma once

#include "attention_latent_streams.cuh"
#include "attention_merge.cuh"

namespace narrowgauge::device {

/// Attention over a latent cache on Hopper, whose values are the first channels of the keys in the
/// same shared memory. The sums of 64 rows fill half of all registers, so the warp groups divide
/// the work by kind: one fetches keys, one turns them into weights, and two each sum half of the
/// channels. A step's softmax so runs while the step before meets its values.
template <class Config>
class LatentAttention {
  using T = typename Config::Element;
  using Streams = LatentStreams<Config>;
  using Tile = typename Streams::Tile;
  using Softmax = Band<Tile>;

  enum Group { kFirstSummer, kSecondSummer, kWeigher, kFetcher, kGroups };

 public:
  using Params = LatentAttentionParams;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    Streams streams;
    streams.initialize(kSummingThreads / kWarpSize);
    if (!kCoded && threadIdx.x == 0) {
      prefetch_tensor_map(params.keys);
    }
    wait_for_previous_kernel();
    clear_split_tile(params.split_tiles);
    // Without this copy, the compiler reads them again and redoes its divisions after each store.
    const AttentionParams attention = params.attention;
    Share<Tile> share(attention);

    const int warp = warp_index();
    const int group = warp / kGroupWarps;
    const int first_row = warp % kGroupWarps * 16;
    if (group == kFetcher) {
      shrink_registers_to<kFetcherRegisters>();
      if (warp % kGroupWarps < Streams::kFetchingWarps) {
        share.for_each_piece([&](const Tile& tile) { streams.fetch_keys(params, tile); });
      }
    } else if (group == kWeigher) {
      shrink_registers_to<kWeigherRegisters>();
      share.for_each_piece([&](const Tile& tile) { weigh(tile, streams, first_row); });
    } else {
      grow_registers_to<kSummerRegisters>();
      share.for_each_piece([&](const Tile& tile) {
        Summer summer(group);
        summer.sum(tile, streams);
        finish_or_leave_part<T, kSummingThreads, Streams::kRows, kChannels>(
            tile, params.split_tiles, [&](auto take) { summer.hand_over(tile, first_row, take); });
      });
    }
  }

 private:
  static constexpr int kKeys = Streams::kKeys;
  static constexpr int kChannels = Streams::kShape.channels();
  static constexpr int kGroupChannels = Streams::kShape.group_channels();
  static constexpr int kSummingThreads = 2 * kGroupThreads;
  static constexpr bool kCoded = Tile::Cache::kCoded;

  /// For a thread of each group, 512 in all.
  static constexpr int kSummerRegisters = 176;
  static constexpr int kFetcherRegisters = kCoded ? 64 : 40;
  static constexpr int kWeigherRegisters = 512 - 2 * kSummerRegisters - kFetcherRegisters;

  /// Sends each step's weights and factors, and in the end the softmax.
  static __device__ void weigh(const Tile& tile, Streams& streams, int first_row) {
    streams.copy_queries(tile, kWeigher);
    const typename Softmax::CommonKeys common_keys(tile, first_row, first_row + 15);
    Softmax softmax;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
      const int first_key = tile.first_key_of(step);
      streams.keys.wait_until_filled();
      if constexpr (!kCoded) {
        clear_other_rows(tile, first_key, streams.keys, kWeigher);
      }
      float scores[kKeys / 2];
      multiply_keys(streams, scores);

      const TokenScales scales = {.keys = streams.scales(), .values = streams.scales()};
      Softmax::score(tile, first_row, first_key, scores, scales);
      if (!common_keys.hold(first_key, kKeys)) {
        Softmax::mask(tile, first_row, first_key, scores);
      }
      const auto factors = softmax.exponentiate(tile, scores, scales);
      const auto weights = [&](int key) {
        Words packed = Softmax::template operand<T>(scores, key);
        pin(packed.items);
        return packed;
      };
      streams.weights.send(factors, weights(0), weights(16), weights(32), weights(48));
      // The summers release the keys, once they have used them as values.
      streams.keys.advance();
    }
    streams.weights.send(softmax);
  }

  static __device__ void multiply_keys(const Streams& streams, float (&scores)[kKeys / 2]) {
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < Config::kHeadSize * 2; byte += 32) {
      Wgmma<kKeys>::template multiply<T>(scores, streams.queries.operand(byte),
                                         streams.keys.operand(byte), byte > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
  }

  /// One group's channels of a piece's weighted sum of values. If their lines are odd in number,
  /// both groups sum the middle one.
  class Summer {
   public:
    __device__ explicit Summer(int group)
        : first_channel_(group * (kChannels - kGroupChannels)),
          first_own_channel_(group * kGroupChannels) {}

    __device__ void sum(const Tile& tile, Streams& streams) {
#pragma unroll 1
      for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
        add_step(streams);
      }
      streams.weights.receive(softmax_);
      // Or else the compiler works out every channel's address ahead of the loop, in local memory.
      asm volatile("" : "+r"(first_channel_));
    }

    /// See `Band::hand_over`.
    template <class Take>
    __device__ void hand_over(const Tile& tile, int first_row, Take take) const {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int channel = first_channel_ + slab * kSlabChannels;
        if (kChannels == 2 * kGroupChannels || channel >= first_own_channel_) {
          softmax_.hand_over(sums_[slab], tile, {.row = first_row, .channel = channel}, take);
        }
      }
    }

   private:
    /// Of one product, which may not need more registers than a thread has at launch.
    static constexpr int kSlabChannels = kChannels % 256 == 0 ? 128 : 64;
    static constexpr int kSlabs = kGroupChannels / kSlabChannels;
    static_assert(kGroupChannels % kSlabChannels == 0 && kChannels % kSlabChannels == 0,
                  "a slab is stored by one group, so the line that both sum must be a slab");

    __device__ void add_step(Streams& streams) {
      typename Softmax::Factors factors;
      Words weights[kKeys / 16];
      streams.weights.receive(factors, weights[0], weights[1], weights[2], weights[3]);
#pragma unroll
      for (auto& sums : sums_) {
        Softmax::rescale(sums, factors);
        pin(sums);
      }

      streams.keys.wait_until_filled();
      wgmma_begin();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const SharedOperand values = streams.values(first_channel_ + slab * kSlabChannels);
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          Wgmma<kSlabChannels>::template add_untransposed<T>(sums_[slab], weights[key / 16],
                                                             values.advanced(key * kLineBytes));
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
#pragma unroll
      for (auto& sums : sums_) {
        pin(sums);
      }
      streams.keys.release_and_advance();
    }

    int first_channel_;
    const int first_own_channel_;
    Softmax softmax_;
    float sums_[kSlabs][kSlabChannels / 2] = {};
  };
};

}  // namespace narrowgauge::device
