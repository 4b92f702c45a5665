#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace narrowgauge {

/// Copies tokens within a cache, in many layers at once. Moves happen in order, so one may write
/// where an earlier one read, or read what it wrote.
struct CacheMove {
  static constexpr std::string_view kName = "cache_move";

  /// One head's keys, values or scales of either, through all the pages of a layer.
  struct Strip {
    std::byte* data = nullptr;
    /// From a page to the next.
    std::int64_t page_bytes = 0;
    std::int64_t slot_bytes = 0;
  };

  struct Slot {
    std::int32_t page = 0;
    std::int32_t index = 0;

    [[nodiscard]] std::byte* in(const Strip& strip) const {
      return strip.data + page * strip.page_bytes + index * strip.slot_bytes;
    }
  };

  /// Adjacent slots of one page, to others that they do not overlap.
  struct Move {
    Slot source;
    Slot destination;
    std::int32_t slots = 1;
  };

  struct Problem {
    std::int64_t strips = 0;
    std::int64_t moves = 0;

    [[nodiscard]] bool empty() const { return strips == 0 || moves == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    const Strip* strips = nullptr;
    /// On the host. Each is made in every strip.
    const Move* moves = nullptr;
  };
};

}  // namespace narrowgauge
