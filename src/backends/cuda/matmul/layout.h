#pragma once

#include <cstdint>
#include <optional>

#include "backends/cuda/kernels/weight_tile.h"
#include "core/matrix.h"
#include "formats/weight_spec.h"

namespace narrowgauge::cuda {

/// Where things are in a packed weight; `weight_tile.h` describes the layout.
struct PackedGeometry {
  explicit PackedGeometry(const WeightSpec& spec);

  [[nodiscard]] std::int64_t tile_offset(std::int64_t panel, std::int64_t block) const {
    return (panel * blocks + block) * tile.bytes();
  }
  [[nodiscard]] std::int64_t channel_scales_offset() const { return tile_offset(panels, 0); }

  /// Whether the packer scales each channel's group scales to at most 1, but for fillers, by a
  /// power of two that the channel's own scale takes back. Small ones would otherwise lose bits in
  /// f16.
  [[nodiscard]] bool has_unit_scales() const {
    const bool has_offsets = zero_type && is_float(*zero_type);
    return scale_type && (is_float(*scale_type) || scale_type == DType::e8m0) && !has_offsets;
  }

  device::WeightTile tile;
  /// Of what the tiles hold beside their codes.
  std::optional<DType> scale_type;
  std::optional<DType> zero_type;
  std::int64_t panels = 0;
  std::int64_t blocks = 0;
};

}  // namespace narrowgauge::cuda
