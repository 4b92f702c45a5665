#pragma once

#include "blocks.cuh"
#include "row_prologue.cuh"
#include "scale_layout.cuh"

namespace narrowgauge::device {

/// The prologue as a kernel of its own. A block takes a row or, if no step needs the whole row, a
/// segment of one. Each thread holds `kChunks` chunks; 0 means that the row is kept in memory.
template <class Config>
class Prologue {
  using Input = typename Config::Input;
  using Scale = typename Config::ElementScale;
  using Layout = ScaleLayout<Config::kScaleTileRows>;
  using Row = Select<Config::kChunks == 0, MemoryRow<Input, Config::kWarps>,
                     RegisterRow<Input, Config::kWarps, Config::kChunks, Config::kRegular>>;
  using Steps = RowPrologue<Config, Row>;

 public:
  using Params = PrologueParams;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 512 / kThreads;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const u32 row = blockIdx.x / params.segments;
    const int segment = blockIdx.x % params.segments;
    if (blockIdx.x == 0) {
      Steps::prefetch_parameters(params.input);
    }
    wait_for_previous_kernel();

    Steps steps(params.input, place(params, row, segment));
    const bool keeps_sum = params.residual_sum != nullptr && !Config::kMeasures;
    steps.load(row,
               keeps_sum ? params.residual_sum + row * params.residual_sum_row_bytes : nullptr);
    if constexpr (Config::kMeasures) {
      measure(params, largest_magnitude<Config::kWarps>(steps.row()));
    } else {
      u8* output = params.output + row * params.output_row_bytes;
      Scale* scales =
          static_cast<Scale*>(params.scales.data) + Layout::index(params.scales, row, 0);
      const TokenTerms terms = steps.store(
          output, params.input.columns,
          [&](u32 block, Scale scale) { scales[Layout::index(params.scales, 0, block)] = scale; });
      if (segment == 0 && threadIdx.x == 0) {
        keep_terms(params, row, terms);
      }
      Layout::clear_padding(params.scales);
    }
  }

 private:
  static __device__ Row place(const Params& params, int row, int segment) {
    if constexpr (Config::kChunks == 0) {
      u8* room = Config::kInShared ? dynamic_shared_memory()
                                   : params.workspace + row * params.working_row_bytes;
      return Row(room, params.working_row_bytes / sizeof(Input));
    } else {
      return Row(segment);
    }
  }

  static __device__ void keep_terms(const Params& params, int row, TokenTerms terms) {
    using RowSum = typename Config::RowSum;
    if constexpr (kPresent<RowSum>) {
      static_cast<RowSum*>(params.sums)[row] = from_float<RowSum>(terms.sum);
    }

    using Scaling = typename Config::Scaling;
    constexpr bool kForEachRow = kSame<Scaling, Computed> || kSame<Scaling, Bounded> ||
                                 Config::kExpands || Config::kByExpert;
    if (!kForEachRow && row != 0) {
      return;
    }
    if constexpr (Config::kOuterScale || Config::kExpands) {
      params.outer_scales[row] = terms.scale;
    } else if constexpr (Steps::kQuantizes && Config::kScaleColumns == 0) {
      const float scale = kSame<Scale, f16> ? at_most(terms.scale, kLargestHalf) : terms.scale;
      static_cast<Scale*>(params.scales.data)[row] = from_float<Scale>(scale);
      if constexpr (Config::kZeroPoint) {
        params.zeros[row] = terms.zero;
      }
    }
  }

  /// The blocks meet at two counters: one holds the bits of the largest magnitude so far.
  static __device__ void measure(const Params& params, float largest) {
    if (threadIdx.x == 0) {
      atomicMax(&params.counters[1], __float_as_uint(largest));
    }
    if (arrives_last(&params.counters[0], gridDim.x) && threadIdx.x == 0) {
      *params.largest = __uint_as_float(atomicExch(&params.counters[1], 0));
    }
  }
};

}  // namespace narrowgauge::device
