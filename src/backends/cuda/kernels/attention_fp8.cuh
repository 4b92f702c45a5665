#pragma once

#include "attention_streams.cuh"

// The operands of `WgmmaAttention` when it multiplies in e4m3.
namespace narrowgauge::device {

/// Four lanes turn a row of a `Stream` into e4m3 codes, which fill their range and the row's first
/// line. Returns their scale.
template <class T, int kSize, class Queries>
__device__ inline float round_query(const Queries& queries, int row) {
  constexpr float kLargestCode = 448;
  const int own = lane_index() % 4;

  // A lane has four of every 16 channels.
  Vector<float, 4> quads[kLineBytes / 16] = {};
  // A scale of zero would turn a masked score into NaN.
  float largest = 0x1p-64F;
#pragma unroll
  for (int quad = 0; quad < kSize / 16; ++quad) {
    const u8* const piece = queries.stage() + Queries::piece_offset(row, 2 * quad + own / 2);
    const auto numbers = reinterpret_cast<const Vector<T, 4>*>(piece)[own % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      quads[quad][i] = to_float(numbers[i]);
      largest = fmaxf(largest, fabsf(quads[quad][i]));
    }
  }
  const float scale = reduce_lanes<4>(largest, Larger{}) * (1 / kLargestCode);
  const float gain = __frcp_rn(scale);

  __syncwarp();
#pragma unroll
  for (int quad = 0; quad < kLineBytes / 16; ++quad) {
    const Vector<float, 4>& numbers = quads[quad];
    u8* const piece = queries.stage() + Queries::piece_offset(row, quad);
    reinterpret_cast<u32*>(piece)[own] =
        pack_e4m3_quad(numbers[0] * gain, numbers[1] * gain, numbers[2] * gain, numbers[3] * gain);
  }
  return scale;
}

/// The copy engine brings the keys' codes as the tensor cores take them. Those have no transposed
/// 8-bit operand, so the values pass through a ring of their own, and two warps transpose them.
template <class Config>
class Fp8Streams : public AttentionStreams<Config> {
  using Base = AttentionStreams<Config>;

 public:
  using Base::kKeys;
  using typename Base::Cache;
  using typename Base::Tile;
  using typename Base::Values;

  __device__ void initialize(int consumer_warps) const {
    this->queries.initialize(kQueryWarps, consumer_warps);
    this->keys.initialize(Cache::kTokenScales ? 1 + kWarpSize : 1, consumer_warps);
    this->values.initialize(kQueryWarps, consumer_warps);
    value_codes_.initialize(1, kQueryWarps);
  }

  __device__ void fetch(const WgmmaAttentionParams& params, const Tile& tile, int warp) {
    if (warp < kQueryWarps) {
      this->copy_queries(tile);
      transpose_values(tile, warp);
    } else if (warp == kQueryWarps) {
      copy_cache<Config::kBoxKeys>(tile, params.keys, this->keys, [&](int step, Barrier filled) {
        if constexpr (Cache::kTokenScales) {
          copy_scales(tile, tile.first_key_of(step));
          filled.arrive_after_copies();
        }
      });
    } else {
      copy_cache<Config::kBoxKeys>(tile, params.values, value_codes_);
    }
  }

 private:
  using Base::kQueryWarps;
  using Codes = Stream<WgmmaAttentionShape::kStages, kKeys, 1>;

  static_assert(kKeys <= kLineBytes && Config::kHeadSize <= kLineBytes);
  static constexpr int kCodesOffset = Base::kShape.value_codes_offset();

  __device__ void copy_scales(const Tile& tile, int first_key) const {
    const TokenScales scales = this->scales();
#pragma unroll 1
    for (int key = lane_index(); key < kKeys; key += kWarpSize) {
      const bool held = tile.holds(first_key + key);
      const i64 row = held ? tile.cache_row(first_key + key) : 0;
      copy_word_or_zero_async(shared_address(scales.keys + key), tile.params.key_scales + row,
                              held);
      copy_word_or_zero_async(shared_address(scales.values + key), tile.params.value_scales + row,
                              held);
    }
  }

  __device__ void transpose_values(const Tile& tile, int warp) {
    for (int step = tile.first_step; step < tile.end_step; step = tile.step_after(step)) {
      value_codes_.wait_until_filled();
      const Barrier filled = this->values.wait_until_free();
#pragma unroll 1
      for (int key = warp * 32; key < kKeys; key += kQueryWarps * 32) {
        transpose(key, held_bytes(tile, tile.first_key_of(step) + key));
      }
      this->values.publish_and_advance(filled);
      value_codes_.release_and_advance();
    }
  }

  /// Masks for the lane's two words of a channel. A weight of zero would not cancel a NaN.
  static __device__ Vector<u32, 2> held_bytes(const Tile& tile, int first_key) {
    const u32 held = __ballot_sync(kWholeWarp, tile.holds(first_key + lane_index()));
    Vector<u32, 2> masks = {~0U, ~0U};
    if (held != kWholeWarp) {
#pragma unroll
      for (int own = 0; own < 8; ++own) {
        if ((held >> own_token(own) & 1) == 0) {
          masks[own / 4] &= ~(0xFFU << own % 4 * 8);
        }
      }
    }
    return masks;
  }

  /// Of 32 keys. A transposing load gives a lane two channels of the very keys whose weights it
  /// would hold, so they come out in the order of `Band::operand`.
  __device__ void transpose(int first_key, Vector<u32, 2> masks) const {
    constexpr int kLoadsInFlight = 2;
    // Half of the lanes start with their odd channel, so that no two meet in a bank.
    const int first_parity = lane_index() / 16;
#pragma unroll
    for (int first = 0; first < Base::kChannels / 16; first += kLoadsInFlight) {
      Words loaded[kLoadsInFlight];
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        const int offset = Codes::piece_offset(first_key + lane_index(), first + load);
        loaded[load] = load_matrices_transposed(shared_address(value_codes_.stage() + offset));
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int half = word / 2;
        const int parity = first_parity ^ word % 2;
        const int offset =
            Values::piece_offset(lane_index() / 4 * 2 + parity, first_key / 16 + half);
        u8* const line = this->values.stage() + offset + lane_index() % 4 * 4;
#pragma unroll
        for (int load = 0; load < kLoadsInFlight; ++load) {
          const u32 codes = __byte_perm(loaded[load][2 * half], loaded[load][2 * half + 1],
                                        parity == 0 ? 0x6420 : 0x7531);
          // Sixteen channels are a whole number of the swizzle's periods.
          *reinterpret_cast<u32*>(line + (first + load) * 16 * kLineBytes) = codes & masks[half];
        }
      }
    }
  }

  Codes value_codes_{kCodesOffset, Base::kBarriers + 3 * Base::kRingBarrierBytes};
};

}  // namespace narrowgauge::device
