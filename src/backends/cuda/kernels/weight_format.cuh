#pragma once

#include "decoders.cuh"
#include "weight_tile.h"

namespace narrowgauge::device {

/// A weight's format, and how it meets the activations. `Config::Scale` and `Config::Zero` are
/// `Absent` where the tiles hold none. An i8 zero is subtracted; a float one is added after
/// scaling.
template <class Config>
struct WeightFormat {
  using Code = typename Config::Code;
  using Scale = Select<kSame<typename Config::Scale, e8m0>, Halvings, typename Config::Scale>;
  using Zero = typename Config::Zero;
  using Operand = typename Config::Operand;

  static constexpr bool kHasScales = !kSame<Scale, Absent>;
  static constexpr bool kHasZeros = kSame<Zero, i8>;
  static constexpr bool kHasOffsets = !kSame<Zero, Absent> && !kHasZeros;

  static constexpr WeightTile tile() {
    return {Config::kCodeBits, static_cast<CodeOrder>(Config::kCodeOrder), Config::kGroupColumns,
            kHasScales ? sizeof(Scale) : 0, kHasZeros || kHasOffsets ? sizeof(Zero) : 0};
  }

  static constexpr CodeOrder kOrder = tile().order;
  static constexpr bool kDecoded = tile().is_decoded();
  static constexpr int kColumns = tile().columns();
  static constexpr int kGroups = tile().groups();
  static constexpr int kCodeBytes = tile().code_bytes();
  static constexpr int kSideBytes = tile().side_bytes();
  static constexpr int kTileBytes = tile().bytes();

  /// A step is one tensor-core instruction: 32 bytes of operands along K.
  static constexpr int kSteps = kColumns * sizeof(Operand) / 32;
  static constexpr int kGroupSteps = kGroups == 0 ? kSteps : kSteps / kGroups;

  /// Whether each block has a scale of its own for every token.
  static constexpr bool kTokenGroups = Config::kTokenGroups != 0;

  /// One weight, up to its channel's scale, for kernels that do without the tensor cores.
  static __device__ float value_at(const u8* tile_data, int channel, int column) {
    const auto at = [&]<class T>(T, int offset) {
      return to_float(*reinterpret_cast<const T*>(tile_data + offset));
    };
    const int offset = tile().code_offset(channel, column);
    const int group = kGroups == 0 ? 0 : column / (kColumns / max(kGroups, 1));
    float value;
    if constexpr (Config::kCodeBits == 4) {
      const u32 pair = Decoder<Code>::template pair<bf16>(tile_data[offset / 8] >> (offset % 8));
      value = pair_element<bf16>(pair, 0);
    } else {
      value = at(Code{}, offset / 8);
    }
    if constexpr (kHasZeros) {
      value -= at(Zero{}, tile().zero_offset(channel, group));
    }
    if constexpr (kHasScales) {
      value *= at(Scale{}, tile().scale_offset(channel, group));
    }
    if constexpr (kHasOffsets) {
      value += at(Zero{}, tile().zero_offset(channel, group));
    }
    return value;
  }
};

}  // namespace narrowgauge::device
