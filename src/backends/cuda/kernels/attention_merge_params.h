#pragma once

#include "attention_params.h"

namespace narrowgauge::device {

/// The tile that a block has begun but left others to finish.
struct SplitTile {
  TilePlace place;
  /// See `Meeting`.
  int first_part;
  /// Zero if there is no such tile.
  int parts;
};

/// The grid is a tile's rows x runs of the split tiles.
struct MergeParams {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 6;

  AttentionParams attention;
  /// One for each block of the launch before.
  const SplitTile* split_tiles;
  int blocks;
};

}  // namespace narrowgauge::device
