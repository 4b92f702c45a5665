#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
#include "row_prologue.cuh"
#include "strip_queue.cuh"

namespace narrowgauge::device {

/// Adds a strip's product with the rows whose `load_matrices` address is `activations`. Group
/// scales multiply the fp32 sums, so no weight is rounded.
template <class Format, class Total>
__device__ inline void multiply_strip(const Strip<Format>& strip, u32 activations,
                                      Total (&sums)[4]) {
  const auto add_group = [&](int group, Total(&target)[4]) {
#pragma unroll
    for (int i = 0; i < Format::kGroupSteps; i += 2) {
      const int step = group * Format::kGroupSteps + i;
      const Words x = load_matrices(activations + step * 32);
      mma<typename Format::Operand>(target, strip.fragment(step), x[0], x[1]);
      mma<typename Format::Operand>(target, strip.fragment(step + 1), x[2], x[3]);
    }
  };
  if constexpr (Format::kGroups == 0) {
    add_group(0, sums);
  } else {
#pragma unroll
    for (int group = 0; group < Format::kGroups; ++group) {
      float unscaled[4] = {};
      add_group(group, unscaled);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(unscaled[i], strip.scales(group).value(i / 2), sums[i]);
      }
    }
  }
}

/// The product for a few rows, which is bound by reading the weights. Needs only sm_80.
///
/// A thread block keeps `kTokens` whole rows in shared memory, running the prologue on them itself,
/// and takes every `gridDim.y`-th strip. Its warps share out the blocks along K, each streaming
/// its weights `kDepth` blocks ahead. After a round of `kRoundStrips` strips
/// their sums meet in shared memory, so no thread block waits for another.
template <class Config>
class MmaMatmul {
  using Format = WeightFormat<Config>;
  using Input = typename Config::Input;
  using Operand = typename Config::Operand;
  using Total = Accumulator<Operand>;

  static constexpr int kWarps = Config::kWarps;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRoundStrips = Config::kRoundStrips;
  static constexpr int kStripPairs = kStripChannels / 2;
  static_assert(kRoundStrips * kTokens * kStripPairs <= kWarps * kWarpSize,
                "each pair of outputs in a round needs a thread");

  using Row = RowPrologue<Config, kWarps / kTokens>;
  using PartialSums = Vector<Total, 2>[kRoundStrips][kWarps][kTokens][kStripPairs];

 public:
  using Params = MmaMatmulParams;
  static constexpr int kThreads = kWarps * kWarpSize;
  /// Half the registers are left for the small kernels that run before and after it.
  static constexpr int kBlocksPerSm = 2;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    MmaMatmul block(params);
    Row::prefetch_parameters(params.matmul.input);

    wait_for_previous_kernel();
    block.stage_rows();
    for (int strip = blockIdx.y; strip < block.strips_; strip += kRoundStrips * gridDim.y) {
      block.run_round(strip);
    }
  }

 private:
  __device__ explicit MmaMatmul(const Params& params)
      : params_(params.matmul),
        shared_(params.shared),
        warp_(warp_index()),
        strips_(ceil_div(params_.epilogue.channels, kStripChannels)),
        queue_(params_.weight, strips_, dynamic_shared_memory() + sizeof(PartialSums)) {}

  __device__ void stage_rows() const {
    const int row = warp_ / (kWarps / kTokens);
    const int token = min(first_token() + row, params_.epilogue.tokens - 1);
    const int padded_columns = params_.weight.blocks * Format::kColumns;
    u8* copy = dynamic_shared_memory() + shared_.input_offset + row * shared_.input_row_bytes;

    float scale = load_token_scale<Config>(params_.epilogue, token);
    const Row prologue(params_.input, reinterpret_cast<Input*>(copy), padded_columns);
    prologue.load(token);
    if constexpr (Row::kQuantizes) {
      u8* codes = operands() + row * shared_.operand_row_bytes;
      scale = prologue.store(reinterpret_cast<Operand*>(codes), padded_columns);
    }
    if (threadIdx.x % (kThreads / kTokens) == 0) {
      token_scales()[row] = scale;
    }
  }

  __device__ void run_round(int first_strip) {
    const int strips = min(kRoundStrips, ceil_div<int>(strips_ - first_strip, gridDim.y));

    // This thread's pair of outputs. What they need from memory arrives during the product.
    const int pair = threadIdx.x % kStripPairs;
    const int row = threadIdx.x / kStripPairs % kTokens;
    const int strip = threadIdx.x / kStripPairs / kTokens;
    const int channel = strip < strips
                            ? (first_strip + strip * gridDim.y) * kStripChannels + 2 * pair
                            : params_.epilogue.channels;
    const Epilogue<Config> epilogue(params_.epilogue, channel);
    const auto residual = epilogue.addend(first_token() + row);

    __syncthreads();
    multiply(strips);
    __syncthreads();

    if (strip < strips) {
      Vector<Total, 2> total = {};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const Vector<Total, 2> part = partial_sums()[strip][warp][row][pair];
        total = {total[0] + part[0], total[1] + part[1]};
      }
      epilogue.finish(first_token() + row, to_floats(total), token_scales()[row], residual);
    }
  }

  __device__ void multiply(int strips) {
    constexpr int kBlockBytes = Format::kColumns * sizeof(Operand);
    const u32 activations = shared_address(operands()) +
                            lane_index() % kTokens * shared_.operand_row_bytes +
                            lane_index() / 8 * 16;
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip) {
      Total sums[4] = {};
#pragma unroll 1
      for (int turn_start = 0; turn_start < params_.weight.blocks; turn_start += kWarps) {
        const Strip<Format> weights = queue_.pop();
        const int block = turn_start + warp_;
        if (block < params_.weight.blocks) {
          multiply_strip(weights, activations + block * kBlockBytes, sums);
        }
      }
      hand_over(sums, strip);
    }
  }

  __device__ void hand_over(const Total (&sums)[4], int strip) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane_index() % 4 * 2 + i;
      if (row < kTokens) {
        partial_sums()[strip][warp_][row][lane_index() / 4] = {sums[i], sums[i + 2]};
      }
    }
  }

  static __device__ int first_token() {
    return blockIdx.x * kTokens;
  }

  static __device__ PartialSums& partial_sums() {
    return *reinterpret_cast<PartialSums*>(dynamic_shared_memory());
  }

  static __device__ float* token_scales() {
    __shared__ float scales[kTokens];
    return scales;
  }

  __device__ u8* operands() const {
    return dynamic_shared_memory() + shared_.operand_offset;
  }

  const MatmulParams& params_;
  const MmaSharedLayout& shared_;
  const int warp_;
  const int strips_;
  StripQueue<Format, kWarps, Config::kDepth> queue_;
};

}  // namespace narrowgauge::device
