#pragma once

#include <cstdint>

#include "backends/cuda/kernels/weight_tile.h"
#include "formats/weight_spec.h"

namespace narrowgauge::cuda {

/// Where things are in a packed weight; `weight_tile.h` describes the layout.
struct PackedGeometry {
  explicit PackedGeometry(const WeightSpec& spec);

  [[nodiscard]] std::int64_t tile_offset(std::int64_t panel, std::int64_t block) const {
    return (panel * blocks + block) * tile.bytes();
  }
  [[nodiscard]] std::int64_t channel_scales_offset() const { return tile_offset(panels, 0); }

  device::WeightTile tile;
  DType group_scale_type = DType::f32;
  std::int64_t panels = 0;
  std::int64_t blocks = 0;
};

}  // namespace narrowgauge::cuda
