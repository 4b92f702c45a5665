#pragma once

#include "attention_fp8.cuh"
#include "attention_queue.cuh"
#include "attention_streams.cuh"

namespace narrowgauge::device {

/// Attention for many rows on Hopper. One warp group fetches, also ahead into the block's next
/// tile, and two take 64 rows each.
///
/// The exponentials take half as long as the products, so they are hidden twice: a group works on
/// one step's scores while the step before meets its values, and the groups take turns at the
/// tensor cores.
///
/// Sums of e4m3 products keep only about 13 bits there, so each step sums its values from zero and
/// adds them in fp32. That leaves no registers to overlap steps: only the turns hide exponentials.
template <class Config>
class WgmmaAttention {
  using T = typename Config::Element;
  static constexpr bool kFp8 = Config::kRoundsToFp8;
  using Streams = Select<kFp8, Fp8Streams<Config>, AttentionStreams<Config>>;
  using Tile = typename Streams::Tile;
  using Key = Select<kFp8, e4m3, T>;
  using Weight = Select<kFp8, e4m3, typename Tile::Cache::Weight>;
  using Softmax = Band<Tile, Weight>;

  static constexpr int kKeys = Streams::kKeys;
  static constexpr int kKeyBytes = Config::kHeadSize * sizeof(Key);
  static constexpr int kFragmentKeys = 32 / sizeof(Weight);
  static constexpr int kChannels = Streams::kChannels;
  static constexpr int kConsumerWarps = 2 * kGroupWarps;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kQueueOffset = Streams::kShape.queue_offset();

 public:
  using Params = WgmmaAttentionParams;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    Streams streams;
    streams.initialize(kConsumerWarps);
    TileQueue<Tile, kQueueOffset> queue(params.attention);
    queue.initialize(kThreads / kWarpSize);
    wait_for_previous_kernel();

    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      shrink_registers_to<40>();
      const int producer = warp - kConsumerWarps;
      queue.for_each(/*is_dealer=*/producer == 0, [&](const Tile& tile) {
        if (!tile.is_keyless()) {
          streams.fetch(params, tile, producer);
        }
      });
      // A barrier may still await this thread's last copies.
      wait_for_all_copies();
    } else {
      grow_registers_to<232>();
      const int group = warp / kGroupWarps;
      const Turns turns(group);
      queue.for_each(/*is_dealer=*/false, [&](const Tile& tile) {
        if (tile.is_keyless()) {
          finish_keyless_tile<T, kConsumerThreads, kChannels>(tile);
        } else {
          WgmmaAttention(tile, streams, group).attend(turns);
        }
      });
    }
  }

 private:
  __device__ WgmmaAttention(const Tile& tile, Streams& streams, int group)
      : tile_(tile),
        streams_(streams),
        group_(group),
        first_row_(threadIdx.x / kWarpSize * 16),
        common_keys_(tile, first_row_, first_row_ + 15) {}

  __device__ void attend(const Turns& turns) {
    streams_.queries.wait_until_filled();
    if constexpr (kFp8) {
      round_queries();
    }
    streams_.keys.wait_until_filled();
    multiply_keys();
    wgmma_wait<0>();
    // The first step is never skipped, so that there always is one.
    weigh(tile_.first_step);
    int weighed = tile_.first_step;

    // The loop ends with the exponentials. If the wait for the values' product came after them, the
    // assembler would move it ahead of them.
#pragma unroll 1
    for (int step = tile_.step_after(weighed); step < tile_.end_step;
         step = tile_.step_after(step)) {
      prepare_values(Tile::Mask::kMaySkip ? weighed : step - 1);
      streams_.keys.wait_until_filled();
      turns.take();
      if constexpr (kFp8) {
        add_values();
        multiply_keys();
      } else {
        multiply_keys();
        multiply_values();
      }
      turns.pass();
      wgmma_wait<kFp8 ? 0 : 1>();
      weigh(step);
      weighed = step;
    }
    streams_.queries.release_and_advance();

    prepare_values(Tile::Mask::kMaySkip ? weighed : tile_.end_step - 1);
    add_values();
    finish_tile<T, kConsumerThreads, Streams::kRows, kChannels>(
        tile_, [&](auto take) { softmax_.hand_over(sums_, tile_, {.row = first_row_}, take); });
  }

  __device__ void round_queries() {
    query_scales_ = {};
    // Unrolled, its addresses would be kept from tile to tile, in registers that the steps need.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + half * 8 + lane_index() / 4;
      const float scale = round_query<T, Config::kHeadSize>(streams_.queries, row);
      query_scales_ = {half == 0 ? scale : query_scales_[0], scale};
    }
    show_to_tensor_cores();
    synchronize_group(group_);
  }

  __device__ void multiply_keys() {
    pin(scores_);
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kKeyBytes; byte += 32) {
      const SharedOperand queries =
          streams_.queries.operand(byte).advanced(group_ * 64 * kLineBytes);
      Wgmma<kKeys>::template multiply<Key>(scores_, queries, streams_.keys.operand(byte), byte > 0);
    }
    wgmma_commit();
  }

  /// Turns a step's finished dot products into weights.
  __device__ void weigh(int step) {
    pin(scores_);
    const TokenScales scales = streams_.scales();
    streams_.keys.release_and_advance();
    const int first_key = tile_.first_key_of(step);
    typename Softmax::Factors row_scales = {1, 1};
    if constexpr (kFp8 && Tile::Score::kProportional) {
      row_scales = query_scales_;
    } else if constexpr (kFp8) {
      Softmax::rescale(scores_, query_scales_);
    }
    Softmax::score(tile_, first_row_, first_key, scores_, scales);
    if (!common_keys_.hold(first_key, kKeys)) {
      Softmax::mask(tile_, first_row_, first_key, scores_);
    }
    factors_ = softmax_.exponentiate(tile_, scores_, scales, row_scales);
    pin(scores_);
  }

  /// Readies all that a step's product with the values needs, once the one before has ended.
  __device__ void prepare_values(int step) {
    if constexpr (!kFp8) {
      wgmma_wait<0>();
      pin(sums_);
      if (step > tile_.first_step) {
        streams_.values.release_and_advance();
      }
      Softmax::rescale(sums_, factors_);
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += kFragmentKeys) {
      weights_[key / kFragmentKeys] = Softmax::template operand<Weight>(scores_, key);
      pin(weights_[key / kFragmentKeys].items);
    }
    pin(sums_);
    streams_.values.wait_until_filled();
    if constexpr (!Tile::Cache::kCoded) {
      // Each group clears them all, so that neither waits for the other.
      clear_other_rows(tile_, tile_.first_key_of(step), streams_.values, group_);
    }
  }

  __device__ void multiply_values() {
    const SharedOperand values = streams_.values.operand(0).across(Streams::Values::kColumnBytes);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      Wgmma<kChannels>::template add_untransposed<Weight>(sums_, weights_[key / 16],
                                                          values.advanced(key * kLineBytes));
    }
    wgmma_commit();
  }

  /// A step's product with the values, from its start to its end.
  __device__ void add_values() {
    if constexpr (kFp8) {
      float step_sums[kChannels / 2];
      pin(step_sums);
      wgmma_begin();
#pragma unroll
      for (int key = 0; key < kKeys; key += kFragmentKeys) {
        Wgmma<kChannels>::template multiply<e4m3>(step_sums, weights_[key / kFragmentKeys],
                                                  streams_.values.operand(key), key > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(step_sums);
      Softmax::rescale_and_add(sums_, factors_, step_sums);
    } else {
      multiply_values();
      wgmma_wait<0>();
    }
    pin(sums_);
    streams_.values.release_and_advance();
  }

  const Tile& tile_;
  Streams& streams_;
  const int group_;
  const int first_row_;
  const typename Softmax::CommonKeys common_keys_;

  Softmax softmax_;
  typename Softmax::Factors factors_;
  float scores_[kKeys / 2];
  Words weights_[kKeys / kFragmentKeys];
  float sums_[kChannels / 2] = {};
  /// Only in e4m3.
  typename Softmax::Factors query_scales_;
};

}  // namespace narrowgauge::device
