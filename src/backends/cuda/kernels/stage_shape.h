#pragma once

#include "weight_tile.h"

namespace narrowgauge::device {

/// One barrier says that a stage is full, and another that it is free.
constexpr int kStageBarrierBytes = 16;

/// What one stage of the tiled matmul's ring holds, in bytes. The host plans by it.
struct StageShape {
  WeightTile weights;
  int operand_bytes = 2;
  int tokens = 0;
  /// Warp groups side by side, and the panels of each.
  int groups = 1;
  int panels = 1;
  /// Whether tokens are the A operand. The panels' lines must then follow one another, so only the
  /// first 16 bytes of each group's scales come along, and lie apart.
  bool token_rows = false;
  bool token_scales = false;

  [[nodiscard]] constexpr int activation_bytes() const {
    return tokens * weights.columns() * operand_bytes;
  }
  [[nodiscard]] constexpr int panel_bytes() const {
    return token_rows ? kPanelStrips * weights.code_bytes() : weights.shared_bytes();
  }
  [[nodiscard]] constexpr int weight_bytes() const { return groups * panels * panel_bytes(); }
  [[nodiscard]] constexpr int token_scale_bytes() const { return token_scales ? 4 * tokens : 0; }
  [[nodiscard]] constexpr int block_scale_bytes() const { return token_rows ? 16 * groups : 0; }
  [[nodiscard]] constexpr int scale_bytes() const {
    return token_scale_bytes() + block_scale_bytes();
  }
  [[nodiscard]] constexpr int bytes() const {
    return activation_bytes() + weight_bytes() + scale_bytes();
  }
};

}  // namespace narrowgauge::device
