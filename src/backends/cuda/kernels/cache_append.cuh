#pragma once

#include "head_norm.cuh"

namespace narrowgauge::device {

/// See `CacheAppend` on the host. Options that are off leave no instruction behind.
template <class Config>
class AppendToCache {
 public:
  using Params = CacheAppendParams;
  static constexpr int kThreads = Config::kThreads;
  /// Only the common norm fits 64 registers, and only on its own.
  static constexpr bool kIsHeavy =
      Config::kNormalizes && (Config::kCentres || Config::kDistinctHeads || kThreads > 256 ||
                              kPresent<typename Config::Code>);
  static constexpr int kBlocksPerSm = (kIsHeavy ? 768 : 1024) / kThreads;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const Share share(params, blockIdx.y);
    // Spare threads leave, unless barriers need them. This also keeps the divisions ahead of the
    // wait, where they cost nothing.
    if (Config::kTeamWarps == 0 && !Config::kNormSpansHeads && !share.has_head(0)) {
      return;
    }
    wait_for_previous_kernel();
    const Norm norm(params);
    if constexpr (Config::kNormSpansHeads) {
      // The token's only block takes all of its runs.
      for (int run = 0; run < params.runs; ++run) {
        append(Share(params, run), norm);
      }
    } else {
      append(share, norm);
    }
  }

 private:
  using T = typename Config::Element;
  using Code = typename Config::Code;
  using Share = HeadShare<Config>;
  using Norm = HeadNormHook<Config>;
  using Values = typename Share::Values;
  using PerHead = Floats<Share::kHeads>;

  static __device__ void append(const Share& share, const Norm& norm) {
    const Params& params = share.params;
    const PagedBatch& batch = params.batch;
    const bool is_query = !Config::kCaches || share.part_index == Params::kQueries;
    // Finding the slot takes three trips to memory. In this order, all else happens meanwhile.
    const int sequence = params.sequence_of[share.token];
    const int key = batch.cached[sequence] + share.token - batch.first_token[sequence];
    Values values;
    share.load(values);
    const bool turns = share.pair.turns() && share.part_index != Params::kValues;
    const float angle = turns ? share.pair.angle(share.token, sequence) : 0.0F;
    const i64 row = is_query ? share.token : batch.slot(sequence, key);
    const Turn turn = Turn::by(angle, params.rotation.amplitude);

    if constexpr (Config::kNormalizes) {
      norm.apply(share, values);
    }
#pragma unroll
    for (Floats<2>& pair : values) {
      pair = turns ? turn.apply(pair) : pair;
    }

    if constexpr (kPresent<Code>) {
      const PerHead multipliers = code_multipliers(share, values, row);
      if (!is_query) {
#pragma unroll
        for (int index = 0; index < Share::kHeads; ++index) {
          values[index] = multiply_all(values[index], multipliers[index]);
        }
        store<Code>(share, values, row);
        return;
      }
    }
    store<T>(share, values, row);
  }

  /// Also stores the scales, if they are the token's own. The whole block must take part.
  static __device__ PerHead code_multipliers(const Share& share, const Values& values, i64 slot) {
    const auto has_scale = [&](int index) {
      return share.part_index != Params::kQueries && share.has_head(index);
    };
    PerHead multipliers;
    if constexpr (Config::kTokenScales) {
      const PerHead largest = share.over_channels(
          MaxOrNan{}, [&](int index, int side) { return fabsf(values[index][side]); });
#pragma unroll
      for (int index = 0; index < Share::kHeads; ++index) {
        const auto own =
            RowScale<Code, Computed, false>::of_largest(at_least(largest[index], kMagnitudeFloor));
        multipliers[index] = own.multiplier;
        if (has_scale(index) && share.pair.is_first()) {
          share.part.scales[share.params.batch.row(slot, share.first_head + index)] = own.scale;
        }
      }
    } else {
      // All loads come first, since a reciprocal branches.
#pragma unroll
      for (int index = 0; index < Share::kHeads; ++index) {
        multipliers[index] = has_scale(index) ? share.part.scales[share.first_head + index] : 1.0F;
      }
#pragma unroll
      for (float& multiplier : multipliers.items) {
        multiplier = __frcp_rn(multiplier);
      }
    }
    return multipliers;
  }

  template <class Stored>
  static __device__ void store(const Share& share, const Values& values, i64 row) {
    const PartParams& part = share.part;
    Stored* const first_head =
        part.destination.row<Stored>(row) + share.first_head * part.head_stride;
    Share::for_each([&](int index, int side) {
      if (share.has(index, side)) {
        first_head[index * part.head_stride + share.channels[side]] =
            from_float<Stored>(values[index][side]);
      }
    });
  }
};

}  // namespace narrowgauge::device
