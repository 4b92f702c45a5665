#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
#include "row_prologue.cuh"
#include "strip_queue.cuh"

namespace narrowgauge::device {

/// The product for a few rows, which is bound by reading the weights. Needs only sm_80.
///
/// A thread block keeps `kTokens` whole rows in shared memory, running the prologue on them itself,
/// and takes every `gridDim.x`-th strip. Its warps share out the blocks along K, each streaming
/// its weights `kDepth` blocks ahead. After a round of `kRoundStrips` strips
/// their sums meet in shared memory, so no thread block waits for another.
template <class Config>
class FewRowsMatmul {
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

  using Copy = MemoryRow<Input, kWarps / kTokens>;
  using Row = RowPrologue<Config, Copy, /*kHoldsAllRows=*/true>;
  using PartialSums = Vector<Total, 2>[kRoundStrips][kWarps][kTokens][kStripPairs];

 public:
  using Params = FewRowsMatmulParams;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    FewRowsMatmul block(params);
    Row::prefetch_parameters(params.matmul.input);

    wait_for_previous_kernel();
    block.stage_rows();
    for (int strip = blockIdx.x; strip < block.strips_; strip += kRoundStrips * gridDim.x) {
      block.run_round(strip);
    }
  }

 private:
  __device__ explicit FewRowsMatmul(const Params& params)
      : params_(params.matmul),
        shared_(params.shared),
        warp_(warp_index()),
        strips_(ceil_div(params_.epilogue.channels, kStripChannels)),
        queue_(params_.weight, strips_, dynamic_shared_memory() + sizeof(PartialSums)) {}

  __device__ void stage_rows() const {
    const int row = warp_ / (kWarps / kTokens);
    const int token = min(row, params_.epilogue.tokens - 1);
    const int padded_columns = params_.weight.blocks * Format::kColumns;
    u8* copy = dynamic_shared_memory() + shared_.input_offset + row * shared_.input_row_bytes;

    TokenTerms terms = load_token_terms<Config>(params_.epilogue, token);
    Row prologue(params_.input, Copy(copy, padded_columns));
    prologue.load(token);
    if constexpr (Row::kQuantizes) {
      u8* codes = operands() + row * shared_.operand_row_bytes;
      terms = prologue.store(codes, padded_columns);
    }
    if (threadIdx.x % (kThreads / kTokens) == 0) {
      token_terms()[row] = terms;
    }
  }

  __device__ void run_round(int first_strip) {
    const int strips = min(kRoundStrips, ceil_div<int>(strips_ - first_strip, gridDim.x));

    // This thread's pair of outputs. What they need from memory arrives during the product.
    const int pair = threadIdx.x % kStripPairs;
    const int row = threadIdx.x / kStripPairs % kTokens;
    const int strip = threadIdx.x / kStripPairs / kTokens;
    const int channel = strip < strips
                            ? (first_strip + strip * gridDim.x) * kStripChannels + 2 * pair
                            : params_.epilogue.channels;
    const Epilogue<Config> epilogue(params_.epilogue, channel);
    const auto residual = epilogue.addend(row);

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
      epilogue.finish(row, total, token_terms()[row], residual);
    }
  }

  /// One block of the rows.
  struct Activations {
    u32 address;
    float scales[2] = {1.0F, 1.0F};

    __device__ Words load(int /*eight*/, int step) const {
      return load_matrices(address + step * 32);
    }
    __device__ float scale(int /*eight*/, int i) const { return scales[i]; }
  };

  __device__ Activations activations_of(int block) const {
    const int row_offset = lane_index() % kTokens * static_cast<int>(shared_.operand_row_bytes);
    const int column_offset = block * Format::kColumns * sizeof(Operand) + lane_index() / 8 * 16;
    Activations activations = {shared_address(operands()) + row_offset + column_offset};
    if constexpr (Format::kTokenGroups) {
      const EpilogueParams& params = params_.epilogue;
      const float* scales =
          params.token_scales + min(block, params_.weight.blocks - 1) * params.group_stride;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        activations.scales[i] = scales[min(own_token(i), params.tokens - 1) * params.token_stride];
      }
    }
    return activations;
  }

  __device__ void multiply(int strips) {
    constexpr bool kScalesSums =
        Format::kTokenGroups || (Format::kHasScales && !Format::kHasOffsets && !kSame<Operand, i8>);
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip) {
      Total sums[1][4] = {};
#pragma unroll 1
      for (int turn_start = 0; turn_start < params_.weight.blocks; turn_start += kWarps) {
        const Activations activations = activations_of(turn_start + warp_);
        const Strip<Format> weights[] = {queue_.pop()};
        if (turn_start + warp_ < params_.weight.blocks) {
          multiply_strips<kScalesSums>(weights, activations, sums);
        }
      }
      hand_over(sums[0], strip);
    }
  }

  __device__ void hand_over(const Total (&sums)[4], int strip) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (own_token(i) < kTokens) {
        partial_sums()[strip][warp_][own_token(i)][lane_index() / 4] = own_sums(sums, i);
      }
    }
  }

  static __device__ PartialSums& partial_sums() {
    return *reinterpret_cast<PartialSums*>(dynamic_shared_memory());
  }

  static __device__ TokenTerms* token_terms() {
    alignas(TokenTerms) __shared__ u8 terms[kTokens * sizeof(TokenTerms)];
    return reinterpret_cast<TokenTerms*>(terms);
  }

  __device__ u8* operands() const {
    return dynamic_shared_memory() + shared_.operand_offset;
  }

  const MatmulParams& params_;
  const FewRowsLayout& shared_;
  const int warp_;
  const int strips_;
  StripQueue<Format, kWarps, Config::kDepth> queue_;
};

}  // namespace narrowgauge::device
