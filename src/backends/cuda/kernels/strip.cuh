#pragma once

#include "mma.cuh"
#include "threads.cuh"
#include "weight_format.cuh"

namespace narrowgauge::device {

/// A `T` for each of a thread's two channels and each group of a block. They are kept as bits, or
/// the compiler would spend instructions on splitting them up.
template <class T, int kGroups>
struct GroupValues {
  static constexpr int kStripBytes = kStripChannels * kGroups * sizeof(T);

  Vector<Bits<Vector<T, 2>>, kGroups> bits;

  __device__ void load(const u8* strip_values, int pair = lane_index() / 4) {
    bits = reinterpret_cast<const decltype(bits)*>(strip_values)[pair];
  }

  __device__ T raw(int group, int channel) const {
    return bit_cast<Vector<T, 2>>(bits[group])[channel];
  }

  __device__ float value(int group, int channel) const {
    if constexpr (kSame<T, bf16>) {
      return pair_element<bf16>(bits[group], channel);
    } else if constexpr (kSame<T, e4m3>) {
      return pair_element<f16>(widen_e4m3_pair(bits[group]), channel);
    } else {
      return to_float(raw(group, channel));
    }
  }

  /// Both channels' values, rounded to `Half`.
  template <class Half>
  __device__ u32 pair(int group) const {
    if constexpr (kSame<T, Halvings> && kSame<Half, bf16>) {
      return halvings_to_bf16_pair(bits[group]);
    } else if constexpr (kSame<T, e4m3> && kSame<Half, f16>) {
      return widen_e4m3_pair(bits[group]);
    } else {
      return pack_pair<Half>(value(group, 0), value(group, 1));
    }
  }

  /// The value, rounded to `Half` and twice.
  template <class Half>
  __device__ u32 splat(int group, int channel) const {
    if constexpr (kSame<T, Half>) {
      return pair_splat(bits[group], channel);
    } else {
      return pack_pair<Half>(value(group, channel), value(group, channel));
    }
  }
};

template <int kGroups>
struct GroupValues<Absent, kGroups> {
  static constexpr int kStripBytes = 0;

  __device__ void load(const u8* /*strip_values*/) {}
  __device__ int raw(int /*group*/, int /*channel*/) const { return 0; }
};

/// A thread's share of one strip of a tile, in registers, as a source of A fragments. Fragment
/// register i belongs to the thread's channel i % 2.
template <class Format>
class Strip {
  using Code = typename Format::Code;
  using Operand = typename Format::Operand;
  using Scale = typename Format::Scale;
  using Scales = GroupValues<Scale, Format::kGroups>;

  static constexpr int kPieces = Format::kCodeBytes / (kWarpSize * sizeof(Words));
  static constexpr int kCodeBits = Format::tile().code_bits;
  static constexpr bool kIntegersInE4m3 =
      Format::kOrder == CodeOrder::double_pairs && kSame<Code, i4>;
  /// A scale of one byte is exact in 16 bits, and so can undo the decoder's shrinkage as well.
  static constexpr bool kScalesEnlarge =
      Format::kOrder == CodeOrder::pairs &&
      (kSame<Scale, Halvings> ? kSame<Code, e2m1> || kSame<Code, e4m3>
                              : kSame<Code, e2m1> && kSame<Scale, e4m3>);
  /// An e4m3 scale would overflow if it undid all of it, so the sums stay 2 to this power too
  /// small.
  static constexpr int kLastingShrinkage = kScalesEnlarge && kSame<Scale, e4m3> ? 8 : 0;

 public:
  /// What a 1 in `fragment<0>` stands for.
  static constexpr float kUnit = kIntegersInE4m3 ? kSubnormalE4m3Steps : 1.0F;
  /// What a 1 in `fragment<1>` stands for.
  static constexpr float kScaledUnit = 1 << kLastingShrinkage;

  /// Both load from shared memory.
  __device__ void load_codes(const u8* codes) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if constexpr (Format::kDecoded) {
        pieces_[piece] = reinterpret_cast<const Words*>(codes)[piece * kWarpSize + lane_index()];
      } else {
        const int row = lane_index() % kStripChannels;
        const int swizzled = (piece * 2 + lane_index() / kStripChannels) ^ (row % 8);
        pieces_[piece] = load_matrices(shared_address(codes) + row * kLineBytes + swizzled * 16);
      }
    }
  }

  __device__ void load_side(const u8* side) {
    scales_.load(side);
    zeros_.load(side + Scales::kStripBytes);
  }

  /// Every thread takes the scales of the first two channels.
  __device__ void load_first_scales(const u8* side) {
    scales_.load(side, 0);
  }

  __device__ void load_from_tile(const u8* tile, int strip) {
    load_codes(tile + strip * Format::kCodeBytes);
    load_side(tile + Format::tile().side_offset(strip));
  }

  /// The group scale of a step, for a kernel that applies it to the sums.
  __device__ float scale(int step, int channel) const {
    if constexpr (Format::kHasScales) {
      return scales_.value(step / Format::kGroupSteps, channel);
    } else {
      return 1.0F;
    }
  }

  /// With `kGain` 0, float operands leave out their group scales. Otherwise they take them in,
  /// times the gain, and are rounded once. Integer operands always include them, exactly.
  template <int kGain>
  __device__ Words fragment(int step) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Format::kOrder == CodeOrder::lines) {
        words[i] = pieces_[step][i];
      } else if constexpr (kScalesEnlarge && kGain == 1) {
        words[i] = enlarged_pair(step, i);
      } else if constexpr (Format::kOrder == CodeOrder::pairs) {
        const u32 codes = pair<Operand>(paired_codes(step * 4 + i), step, i % 2);
        words[i] = scaled<Operand, kGain>(codes, step, i % 2);
      } else if constexpr (kIntegersInE4m3 && kGain == 0) {
        words[i] = e4m3_quad(step, i);
      } else if constexpr (Format::kOrder == CodeOrder::double_pairs) {
        words[i] = narrow_to_e4m3(scaled<f16, kGain>(wide_pair(step, i, 0), step, i % 2),
                                  scaled<f16, kGain>(wide_pair(step, i, 1), step, i % 2));
      } else {
        words[i] = quad(step, i);
      }
    }
    return words;
  }

  /// Adds one step's product with a B fragment, on `mma.sync`.
  template <int kGain>
  __device__ void multiply(Accumulator<Operand>* sums, int step, u32 b0, u32 b1) const {
    if constexpr (Format::kOrder == CodeOrder::double_pairs) {
      // `mma` would only widen the codes again.
      static_assert(kGain == 0 || !Format::kHasScales);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words a = {wide_pair(step, 0, half), wide_pair(step, 1, half),
                         wide_pair(step, 2, half), wide_pair(step, 3, half)};
        mma<f16>(sums, a, widen_e4m3_pair(b0 >> (16 * half)), widen_e4m3_pair(b1 >> (16 * half)));
      }
    } else {
      mma<Operand>(sums, fragment<kGain>(step), b0, b1);
    }
  }

 private:
  __device__ u32 word(int index) const {
    return pieces_[index / 4][index % 4];
  }

  /// The thread's `index`-th pair of codes, at bits 0 and 16.
  __device__ u32 paired_codes(int index) const {
    const int bit = index * kCodeBits;
    return word(bit / 16) >> (bit % 16);
  }

  /// The four nibbles of an 8-bit operand's register, at bits 0, 8, 16 and 24.
  __device__ u32 quad_codes(int step, int i) const {
    return word(step * 2 + i / 2) >> (i % 2 * 4);
  }

  /// Less their zero point.
  template <class T>
  __device__ u32 pair(u32 codes, int step, int channel) const {
    if constexpr (Format::kHasZeros) {
      const u32 zeros = __byte_perm(zeros_.bits[step / Format::kGroupSteps], 0, channel * 0x1111);
      return Decoder<Code>::template pair<T>(codes, zeros);
    } else {
      return Decoder<Code>::template pair<T>(codes);
    }
  }

  __device__ u32 enlarged_pair(int step, int i) const {
    constexpr int kExponent = Decoder<Code>::template kShrinkage<Operand> - kLastingShrinkage;
    const u32 scales = scales_.template pair<Operand>(step / Format::kGroupSteps);
    const u32 enlarged = pair_multiply<Operand>(scales, pair_power_of_two<Operand>(kExponent));
    const int bit = (step * 4 + i) * kCodeBits;
    const u32 codes = Decoder<Code>::template shrunk_pair<Operand>(word(bit / 16), bit % 16);
    return pair_multiply<Operand>(codes, pair_splat(enlarged, i % 2));
  }

  /// One half of an e4m3 operand's register, in f16.
  __device__ u32 wide_pair(int step, int i, int half) const {
    if constexpr (Format::tile().has_quads()) {
      // With the middle bytes swapped, neighbours lie 16 bits apart.
      const u32 in_pairs = __byte_perm(quad_codes(step, i - i % 2), 0, 0x3120);
      return pair<f16>(in_pairs >> (half * 8 + i % 2 * 4), step, i % 2);
    } else {
      return pair<f16>(paired_codes((step * 4 + i) * 2 + half), step, i % 2);
    }
  }

  __device__ u32 e4m3_quad(int step, int i) const {
    if constexpr (Format::kHasZeros) {
      return decode_i4_to_e4m3(quad_codes(step, i), zeros_.raw(step / Format::kGroupSteps, i % 2));
    } else {
      return decode_i4_to_e4m3(quad_codes(step, i));
    }
  }

  __device__ u32 quad(int step, int i) const {
    const int group = step / Format::kGroupSteps;
    const i32 scale = Format::kHasScales ? scales_.raw(group, i % 2) : 1;
    return decode_i4_quad(quad_codes(step, i), zeros_.raw(group, i % 2), scale);
  }

  template <class T, int kGain>
  __device__ u32 scaled(u32 codes, int step, int channel) const {
    const int group = step / Format::kGroupSteps;
    if constexpr (kGain == 0 || !Format::kHasScales) {
      return codes;
    } else if constexpr (Format::kHasOffsets) {
      return with_offset<T>(codes, group, channel);
    } else if constexpr (kGain > 1) {
      const float gained = scales_.value(group, channel) * kGain;
      return pair_multiply<T>(codes, pack_pair<T>(gained, gained));
    } else if constexpr (sizeof(Scale) == 1 || kSame<Scale, bf16> || kSame<Scale, T>) {
      return pair_multiply<T>(codes, scales_.template splat<T>(group, channel));
    } else {
      // The scale has more bits than `T`, so it goes in as two terms.
      const u32 high = scales_.template splat<T>(group, channel);
      const float rest = scales_.value(group, channel) - pair_element<T>(high, 0);
      return pair_fma<T>(codes, high, pair_multiply<T>(codes, pack_pair<T>(rest, rest)));
    }
  }

  template <class T>
  __device__ u32 with_offset(u32 codes, int group, int channel) const {
    if constexpr (kSame<Scale, T>) {
      return pair_fma<T>(codes, scales_.template splat<T>(group, channel),
                         zeros_.template splat<T>(group, channel));
    } else {
      const float scale = scales_.value(group, channel);
      const float offset = zeros_.value(group, channel);
      return pack_pair<T>(fmaf(pair_element<T>(codes, 0), scale, offset),
                          fmaf(pair_element<T>(codes, 1), scale, offset));
    }
  }

  Words pieces_[kPieces];
  Scales scales_;
  GroupValues<typename Format::Zero, Format::kGroups> zeros_;
};

/// Adds the products of a block's strips with its activations, on `mma.sync`. Sums come in fours,
/// one for each eight tokens. `activations.load(eight, step)` gives the B fragments of two steps,
/// and `activations.scale(eight, i)` the block's scale for the thread's i-th token of the eight.
///
/// With `kScalesSums`, group scales multiply the fp32 sums, so no weight is rounded.
template <bool kScalesSums, class Format, int kStrips, class Activations, class Total, int kCount>
__device__ inline void multiply_strips(const Strip<Format> (&strips)[kStrips],
                                       const Activations& activations,
                                       Total (&sums)[kStrips][kCount]) {
  Total unscaled[kStrips][kCount] = {};
  const auto add_step = [&](int strip, int eight, int step, u32 b0, u32 b1) {
    Total* target = &(kScalesSums ? unscaled : sums)[strip][eight * 4];
    strips[strip].template multiply<kScalesSums ? 0 : 1>(target, step, b0, b1);
    if (kScalesSums && (step + 1) % Format::kGroupSteps == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = strips[strip].scale(step, i / 2) * activations.scale(eight, i % 2);
        sums[strip][eight * 4 + i] += target[i] * scale;
        target[i] = 0;
      }
    }
  };
#pragma unroll
  for (int step = 0; step < Format::kSteps; step += 2) {
#pragma unroll
    for (int eight = 0; eight < kCount / 4; ++eight) {
      const Words b = activations.load(eight, step);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int second = i / kStrips;
        add_step(i % kStrips, eight, step + second, b[2 * second], b[2 * second + 1]);
      }
    }
  }
}

}  // namespace narrowgauge::device
