#pragma once

#include "integers.h"

namespace narrowgauge::device {

/// The grid is the strips. The moves travel here, so that they need no copy of their own.
struct CacheMoveParams {
  static constexpr int kMaxMoves = 64;

  // These three are laid out as in `CacheMove`.
  struct Strip {
    u8* data;
    i64 page_bytes;
    i64 slot_bytes;
  };

  struct Slot {
    i32 page;
    i32 index;
  };

  struct Move {
    Slot source;
    Slot destination;
    i32 slots;
  };

  const Strip* strips;
  int move_count;
  Move moves[kMaxMoves];
};

}  // namespace narrowgauge::device
