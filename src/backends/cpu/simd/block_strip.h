#pragma once

#include "backends/cpu/simd/decoders.h"

// How a weight is read from memory. A core reads faster from a few places at once than from one, so
// it streams several panels by turns, and prefetches one turn ahead in each. The best numbers
// depend on the core, and are worth a tenth of the memory's speed or more. Those for AVX2 were
// found on Zen 3, and the others on Zen 5.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// The rows that one pass over a panel serves.
inline constexpr int kStreamedRows = 4;

inline constexpr std::int64_t kStreams = HWY_TARGET == HWY_AVX2 ? 3 : 2;
inline constexpr std::int64_t kUsualTurnBytes = HWY_TARGET == HWY_AVX2 ? 1024 : 2048;
/// For a product that is bound by arithmetic, to which every change of stream adds.
inline constexpr std::int64_t kLongTurnBytes = 2048;

/// One strip of one block of the weight.
template <class Product>
struct BlockStrip {
  static constexpr std::int64_t kBlockBytes = Product::kSteps * kStepBytes<Product>;
  /// How far the prefetches run ahead; a turn rounds it up to whole blocks. A block's first strip
  /// reads from all of it, so they must not be far behind its end.
  static constexpr std::int64_t kTurnBytes =
      std::max(Product::kTakesLongTurns ? kLongTurnBytes : kUsualTurnBytes, kBlockBytes / 2);

  const std::byte* block;
  std::int64_t strip;

  [[nodiscard]] const std::byte* cells() const {
    return block + strip * kStripLanes * Product::kCellBytes;
  }

  [[nodiscard]] BlockStrip next() const { return {block + kBlockBytes, strip}; }

  /// Prefetches one of `parts` equal parts of this strip's share of the stream.
  HWY_INLINE void prefetch_part(std::int64_t part, std::int64_t parts) const {
    const std::int64_t bytes = kBlockBytes / kPanelStrips / parts;
    prefetch(block, kTurnBytes + (strip * parts + part) * bytes, bytes);
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
