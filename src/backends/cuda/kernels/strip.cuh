#pragma once

#include "threads.cuh"
#include "weight_format.cuh"

namespace narrowgauge::device {

/// One strip of a tile in a warp's registers, as a source of tensor-core A fragments.
template <class Format>
class Strip {
  using Operand = typename Format::Operand;
  using Scales = ScalePair<typename Format::Scale>;

  static constexpr int kPieces = Format::kStripBytes / (kWarpSize * sizeof(Words));

 public:
  /// Loads from shared memory. The scales of successive groups lie `group_bytes` apart.
  __device__ Strip(const u8* codes, const u8* scales, int group_bytes) {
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
#pragma unroll
    for (int group = 0; group < Format::kGroups; ++group) {
      scales_[group] =
          reinterpret_cast<const Scales*>(scales + group * group_bytes)[lane_index() / 4];
    }
  }

  static __device__ Strip in_tile(const u8* tile, int strip) {
    return Strip(tile + strip * Format::kStripBytes,
                 tile + Format::tile().scale_offset(strip * kStripChannels, 0),
                 kPanelChannels * sizeof(typename Format::Scale));
  }

  __device__ Scales scales(int group) const {
    return scales_[group];
  }

  /// Without its group's scales.
  __device__ Words fragment(int step) const {
    if constexpr (Format::kDecoded) {
      return Format::decode(pieces_[step / Format::kHalfSteps], step % Format::kHalfSteps);
    } else {
      return pieces_[step];
    }
  }

  __device__ Words scaled_fragment(int step) const {
    Words words = fragment(step);
    if constexpr (Format::kGroups > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = scales_[step / Format::kGroupSteps].template times<Operand>(words[i], i % 2);
      }
    }
    return words;
  }

 private:
  Words pieces_[kPieces];
  Scales scales_[Format::kGroups > 0 ? Format::kGroups : 1];
};

}  // namespace narrowgauge::device
