#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
#include "row_prologue.cuh"
#include "strip_queue.cuh"

namespace narrowgauge::device {

/// The product for a few rows, which is bound by reading the weights. Needs only sm_80.
///
/// A thread block keeps `kTokens` whole rows in shared memory, running the prologue on them itself,
/// and takes a share of the strips. Teams of its warps share out the blocks along K, each warp
/// streaming its weights `kDepth` blocks ahead. After a round of `kRoundStrips` strips their sums
/// meet in shared memory, so no thread block waits for another.
///
/// With experts, a share may hold strips of several. The rows then change along the way.
template <class Config>
class FewRowsMatmul {
  using Format = WeightFormat<Config>;
  using Input = typename Config::Input;
  using Operand = typename Config::Operand;
  using Total = Accumulator<Operand>;
  using Share = Select<Config::kExperts, ExpertShare<Config>, DenseShare>;
  using Teams = StripTeams<Config>;

  static constexpr int kWarps = Config::kWarps;
  static constexpr int kTeamWarps = Teams::kTeamWarps;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kRoundStrips = Config::kRoundStrips;
  static constexpr int kStripPairs = kStripChannels / 2;
  static_assert(kRoundStrips * kTokens * kStripPairs <= kWarps * kWarpSize,
                "each pair of outputs in a round needs a thread");
  static_assert(kRoundStrips % Teams::kTeams == 0, "only a run's last round may idle a team");

  using Copy = MemoryRow<Input, kWarps / kTokens>;
  using Row = RowPrologue<Config, Copy, /*kHoldsAllRows=*/!Config::kExperts>;
  /// Where the scales of a thread's two tokens are.
  using OwnInputRows = Vector<int, 2>;
  using PartialSums = Vector<Total, 2>[kRoundStrips][kTeamWarps][kTokens][kStripPairs];

 public:
  using Params = FewRowsMatmulParams;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    if constexpr (Config::kExperts) {
      run_experts(params);
    } else {
      run_dense(params);
    }
  }

 private:
  static __device__ void run_dense(const Params& params) {
    const Share share(params);
    FewRowsMatmul block(params, share);
    block.queue_.fill();
    Row::prefetch_parameters(params.matmul.input);

    wait_for_previous_kernel();
    block.stage_rows(share.run(0));
    block.run_rounds(share.run(0));
  }

  /// Which weights to fetch depends on the ranges, which any earlier launch may still be writing.
  /// But rows that need no gathering usually come from a product over the same ranges, so the
  /// block then starts on what it finds there, and checks after the wait.
  static __device__ void run_experts(const Params& params) {
    using Ranges = typename Share::Ranges;
    const Ranges early_ranges(params.matmul.experts);
    Share share(params, early_ranges);
    FewRowsMatmul block(params, share);
    const bool starts_early = params.matmul.input.gather == nullptr;
    if (starts_early) {
      block.queue_.fill();
    }
    Row::prefetch_parameters(params.matmul.input);

    wait_for_previous_kernel();
    const Ranges ranges(params.matmul.experts);
    if (!starts_early || ranges.differ_from(early_ranges)) {
      wait_for_all_copies();
      share = Share(params, ranges);
      block.queue_.fill();
    }
    for (int index = 0; !share.run(index).is_empty(); ++index) {
      const StripRun run = share.run(index);
      block.stage_rows(run);
      block.run_rounds(run);
      __syncthreads();  // The epilogue still needs the tokens' terms.
    }
  }

  __device__ FewRowsMatmul(const Params& params, const Share& share)
      : params_(params.matmul),
        shared_(params.shared),
        queue_(params_, share, dynamic_shared_memory() + sizeof(PartialSums)) {}

  __device__ EpilogueParams epilogue_params(const StripRun& run) const {
    return epilogue_of<Config>(params_, {.index = run.expert, .end = run.end_token});
  }

  __device__ void stage_rows(const StripRun& run) const {
    const int row = teams_.warp / (kWarps / kTokens);
    const int token = min(run.first_token + row, run.end_token - 1);
    // An expert seldom has all its rows. The sums of the others are dropped, whatever they hold.
    const bool is_skipped = Config::kExperts && run.first_token + row >= run.end_token;
    const int padded_columns = is_skipped ? 0 : params_.weight.blocks * Format::kColumns;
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

  __device__ void run_rounds(const StripRun& run) {
    const int round_length = kRoundStrips * Share::stride();
    for (int strip = run.first_strip; strip < run.end_strip; strip += round_length) {
      run_round(run, strip);
    }
  }

  __device__ void run_round(const StripRun& run, int first_strip) {
    const int strips = min(kRoundStrips, ceil_div(run.end_strip - first_strip, Share::stride()));
    const EpilogueParams params = epilogue_params(run);

    // This thread's pair of outputs. What they need from memory arrives during the product.
    const int pair = threadIdx.x % kStripPairs;
    const int row = threadIdx.x / kStripPairs % kTokens;
    const int strip = threadIdx.x / kStripPairs / kTokens;
    const int channel = strip < strips
                            ? (first_strip + strip * Share::stride()) * kStripChannels + 2 * pair
                            : params.channels;
    const Epilogue<Config> epilogue(params, channel);
    const auto residual = epilogue.addend(run.first_token + row);
    const OwnInputRows input_rows = {input_row<Config>(params, run.first_token + own_token(0)),
                                     input_row<Config>(params, run.first_token + own_token(1))};

    __syncthreads();
    multiply(strips, input_rows);
    __syncthreads();

    if (strip < strips) {
      Vector<Total, 2> total = {};
#pragma unroll
      for (int member = 0; member < kTeamWarps; ++member) {
        const Vector<Total, 2> part = partial_sums()[strip][member][row][pair];
        total = {total[0] + part[0], total[1] + part[1]};
      }
      epilogue.finish(run.first_token + row, total, token_terms()[row], residual);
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

  __device__ Activations activations_of(int block, OwnInputRows input_rows) const {
    const int row_offset = lane_index() % kTokens * static_cast<int>(shared_.operand_row_bytes);
    const int column_offset = block * Format::kColumns * sizeof(Operand) + lane_index() / 8 * 16;
    Activations activations = {shared_address(operands()) + row_offset + column_offset};
    if constexpr (Format::kTokenGroups) {
      const EpilogueParams& params = params_.epilogue;
      const float* scales = params.token_scales + min(block, params_.weight.blocks - 1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        activations.scales[i] = scales[input_rows[i] * params.token_stride];
      }
    }
    return activations;
  }

  __device__ void multiply(int strips, OwnInputRows input_rows) {
    constexpr bool kScalesSums =
        Format::kTokenGroups || (Format::kHasScales && !Format::kHasOffsets && !kSame<Operand, i8>);
#pragma unroll 1
    for (int first = 0; first < strips; first += Teams::kTeams) {
      const int strip = first + teams_.team();
      Total sums[1][4] = {};
#pragma unroll 1
      for (int turn_start = 0; turn_start < params_.weight.blocks; turn_start += kTeamWarps) {
        const int block = turn_start + teams_.member();
        const Activations activations = activations_of(block, input_rows);
        const Strip<Format> weights[] = {queue_.pop()};
        if (strip < strips && block < params_.weight.blocks) {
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
        partial_sums()[strip][teams_.member()][own_token(i)][lane_index() / 4] = own_sums(sums, i);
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
  const Teams teams_;
  StripQueue<Config, Share> queue_;
};

}  // namespace narrowgauge::device
