#pragma once

#include <span>

#include "backends/cpu/simd/attention_ends.h"

// The two products of decoding, for a block of keys and the query heads that share them. Channels
// lie across the lanes, and each strip of the cache is widened in registers for a tile of heads.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr int kTileHeads = 4;

/// What decoding keeps for a query head.
struct alignas(kCacheLine) HeadState {
  /// Already scaled.
  HeadBuffer query;
  /// Of the current block; then its weights.
  std::array<float, kMaxBlockKeys> scores;
  /// The weighted sums of the values, in whole strips.
  float* sums;
  Softmax softmax;
  /// By how much the current block shrinks all earlier weights.
  float factor;
  std::int32_t bias_origin;
  /// The current block's `BlockPattern`.
  std::uint64_t pattern;
};

/// Lane i is the sum of the lanes of vector i.
HWY_INLINE Floats sum_each(std::array<Floats, kLanes>& vectors) {
  NARROWGAUGE_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    NARROWGAUGE_UNROLL
    for (std::int64_t index = 0; index < count; ++index) {
      const Floats low = vectors[2 * index];
      const Floats high = vectors[2 * index + 1];
      vectors[index] = hn::ConcatEven(kF32, high, low) + hn::ConcatOdd(kF32, high, low);
    }
  }
  return vectors[0];
}

/// For each head, the dot products with a key and the next, not yet summed across the lanes.
template <DType kType, int kHeads>
HWY_INLINE std::array<Strip<float>, kHeads> dot_two_keys(const HeadState* heads,
                                                         const CacheRows& keys, std::int64_t key) {
  std::array<Strip<float>, kHeads> sums;
  NARROWGAUGE_UNROLL
  for (Strip<float>& pair : sums) {
    pair = splat_strip(0.0F);
  }
  for (std::int64_t channel = 0; channel < keys.size; channel += kStripLanes) {
    const Strip<float> first = load_channels<kType>(keys.row(key), channel);
    const Strip<float> second = load_channels<kType>(keys.row(key + 1), channel);
    NARROWGAUGE_UNROLL
    for (int half = 0; half < 2; ++half) {
      NARROWGAUGE_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        const Floats query = in_order(load(&heads[head].query[channel + half * kLanes]));
        sums[head] = multiply_add({query, query}, {first[half], second[half]}, sums[head]);
      }
    }
  }
  return sums;
}

template <DType kType, int kHeads>
HWY_NOINLINE void score_tile(HeadState* heads, const CacheRows keys, std::int64_t first_key) {
  std::array<std::array<Floats, kLanes>, kHeads> products;
  for (std::int64_t key = 0; key < kLanes; key += 2) {
    const auto sums = dot_two_keys<kType, kHeads>(heads, keys, first_key + key);
    NARROWGAUGE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      products[head][key] = sums[head][0];
      products[head][key + 1] = sums[head][1];
    }
  }
  for (int head = 0; head < kHeads; ++head) {
    store(sum_each(products[head]), &heads[head].scores[first_key]);
  }
}

/// The keys of a block, numbered from its first.
struct BlockKeys {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

template <DType kType, int kHeads>
HWY_NOINLINE void add_value_tile(const HeadState* heads, const CacheRows values,
                                 const BlockKeys seen, std::int64_t channel) {
  constexpr std::int64_t kHeadStride = sizeof(HeadState) / sizeof(float);
  Tile<float, kHeads> tile;
  for (std::int64_t key = seen.begin; key < seen.end; ++key) {
    tile.add(&heads->scores[key], kHeadStride, load_channels<kType>(values.row(key), channel));
  }
  NARROWGAUGE_UNROLL
  for (int head = 0; head < kHeads; ++head) {
    scale_and_add(heads[head].sums + channel, splat_strip(heads[head].factor), tile[head]);
  }
}

/// Calls `body(first head, type, count)` for each tile, with the last two as constants.
template <class Body>
HWY_INLINE void for_each_tile(std::span<HeadState> heads, DType type, const Body& body) {
  with_element(type, [&](auto element) {
    for (std::int64_t first = 0; first < std::ssize(heads); first += kTileHeads) {
      with_constant<kTileHeads>(std::min<std::int64_t>(kTileHeads, std::ssize(heads) - first),
                                [&](auto count) { body(&heads[first], element, count); });
    }
  });
}

/// Sets each head's scores for a vector's worth of keys, which must have whole strips.
inline void score_keys(std::span<HeadState> heads, const CacheRows& keys, std::int64_t first_key) {
  for_each_tile(heads, keys.type, [&](HeadState* tile, auto type, auto count) {
    score_tile<type(), count()>(tile, keys, first_key);
  });
}

/// Shrinks a strip of each head's sums by its factor, and adds the `seen` values under its weights.
/// The others are left out, as a weight of zero would not cancel a NaN.
inline void add_values(std::span<HeadState> heads, const CacheRows& values, const BlockKeys& seen,
                       std::int64_t channel) {
  for_each_tile(heads, values.type, [&](const HeadState* tile, auto type, auto count) {
    add_value_tile<type(), count()>(tile, values, seen, channel);
  });
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
