#pragma once

#include "blocks.cuh"
#include "expert_views.cuh"
#include "memory.cuh"
#include "weight_format.cuh"

// Which work a block of the few-rows product takes: a few runs of strips, in order.
namespace narrowgauge::device {

/// Strips of one weight, and the tokens that meet them.
struct StripRun {
  int expert;
  int first_token;
  int end_token;
  int first_strip;
  int end_strip;

  __device__ bool is_empty() const { return first_strip >= end_strip; }
};

/// Every `gridDim.x`-th strip, with all the tokens.
class DenseShare {
 public:
  __device__ explicit DenseShare(const FewRowsMatmulParams& params)
      : tokens_(params.matmul.epilogue.tokens),
        strips_(ceil_div(params.matmul.epilogue.channels, kStripChannels)) {}

  /// From one strip of a run to the next.
  static __device__ int stride() { return gridDim.x; }

  __device__ StripRun run(int /*index*/) const {
    return {
        .end_token = tokens_, .first_strip = static_cast<int>(blockIdx.x), .end_strip = strips_};
  }

 private:
  int tokens_;
  int strips_;
};

/// A thread's few of the experts' ranges, as they were when it looked.
template <int kThreads>
struct OwnRanges {
  static constexpr int kCount = ceil_div(FewRowsMatmulParams::kMaxExperts, kThreads);

  u32 starts[kCount];
  u32 ends[kCount];

  __device__ explicit OwnRanges(const ExpertParams& experts) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      starts[i] = expert(i) < experts.count ? load_uncached(experts.starts + expert(i)) : 0;
      ends[i] = expert(i) < experts.count ? load_uncached(experts.ends + expert(i)) : 0;
    }
  }

  static __device__ int expert(int i) {
    return threadIdx.x * kCount + i;
  }

  /// For any thread of the block, all of which must ask.
  __device__ bool differ_from(const OwnRanges& other) const {
    bool differs = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      differs |= starts[i] != other.starts[i] || ends[i] != other.ends[i];
    }
    return __syncthreads_or(differs) != 0;
  }
};

/// Each expert's tokens are cut into batches of up to `kTokens`. The strips of all batches are laid
/// in a line, of which the block takes a piece.
///
/// The whole block constructs it. Whatever the ranges hold, its strips exist.
template <class Config>
class ExpertShare {
  using Format = WeightFormat<Config>;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static constexpr int kTokens = Config::kTokens;
  /// What a block could have read while it changes batches.
  static constexpr int kChangeBytes = 32 << 10;

 public:
  using Ranges = OwnRanges<kThreads>;

  __device__ ExpertShare(const FewRowsMatmulParams& params, const Ranges& ranges)
      : batches_(
            reinterpret_cast<TokenBatch*>(dynamic_shared_memory() + params.shared.batch_offset)),
        strips_(ceil_div(params.matmul.epilogue.channels, kStripChannels)) {
    list_batches(ranges, params.matmul.epilogue.tokens);
    cut_line(params.matmul.weight);
  }

  static __device__ int stride() { return 1; }

  /// Past the last, runs are empty.
  __device__ StripRun run(int index) const {
    const int end_strip = min(strips_, end_ - index * strips_);
    if (first_batch_ + index >= batch_count_ || end_strip <= 0) {
      return {};
    }
    const TokenBatch batch = batches_[first_batch_ + index];
    return {.expert = batch.expert,
            .first_token = batch.first_token,
            .end_token = batch.first_token + batch.tokens,
            .first_strip = index == 0 ? start_ : 0,
            .end_strip = end_strip};
  }

 private:
  /// There is room for as many batches as tokens.
  __device__ void list_batches(const Ranges& ranges, int all_tokens) {
    int tokens[Ranges::kCount];
    int batches = 0;
#pragma unroll
    for (int i = 0; i < Ranges::kCount; ++i) {
      tokens[i] = min(ranges.ends[i] - ranges.starts[i], static_cast<u32>(all_tokens));
      batches += ceil_div<u32>(tokens[i], kTokens);
    }
    const PrefixSum sum = prefix_sum<kThreads>(batches);
    batch_count_ = min(sum.total, all_tokens);

    int index = sum.before;
#pragma unroll
    for (int i = 0; i < Ranges::kCount; ++i) {
#pragma unroll 1
      for (int done = 0; done < tokens[i] && index < all_tokens; done += kTokens) {
        batches_[index++] = {.first_token = static_cast<i32>(ranges.starts[i] + done),
                             .expert = static_cast<u16>(Ranges::expert(i)),
                             .tokens = static_cast<u16>(min(kTokens, tokens[i] - done))};
      }
    }
    __syncthreads();
  }

  /// Blocks keep to one batch each, unless equal pieces would be much shorter.
  __device__ void cut_line(const WeightParams& weight) {
    const u32 strips = strips_;
    const u32 equal_length = ceil_div(batch_count_ * strips, gridDim.x);
    const u32 blocks_per_batch = gridDim.x / max(batch_count_, 1);
    const u32 parted_length = ceil_div(strips, max(blocks_per_batch, 1));
    const i64 excess_bytes =
        (i64{parted_length} - equal_length) * weight.blocks * Format::kCodeBytes;

    if (blocks_per_batch > 0 && excess_bytes <= kChangeBytes) {
      first_batch_ = blockIdx.x / blocks_per_batch;
      start_ = blockIdx.x % blocks_per_batch * parted_length;
      end_ = min(start_ + parted_length, strips);
    } else {
      first_batch_ = blockIdx.x * equal_length / strips;
      start_ = blockIdx.x * equal_length % strips;
      end_ = start_ + equal_length;
    }
  }

  TokenBatch* batches_;
  int strips_;
  int batch_count_;
  int first_batch_;
  /// The piece, counted from the first batch's first strip.
  int start_;
  int end_;
};

}  // namespace narrowgauge::device
