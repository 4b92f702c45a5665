#pragma once

#include <atomic>
#include <numeric>

#include "backends/cpu/simd/block_strip.h"
#include "backends/cpu/simd/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// A narrow weight, such as a router's, has too few panels to keep many threads evenly busy. So for
/// few rows its panels are cut along K into parts, by its shape alone.
template <class Block>
class PanelParts {
 public:
  using Sums = PanelSums<typename Block::Word>;

  /// One part of one panel.
  struct Piece {
    std::int64_t panel;
    std::int64_t part;
  };

  /// Where the pieces of a panel meet.
  struct Scratch {
    Sums* sums;
    /// One for each panel.
    std::uint32_t* counters;
  };

  PanelParts(const Matmul::Problem& problem, const Panels& panels)
      : panels_(panels),
        part_blocks_(part_blocks(problem, panels)),
        count_(ceil_div(panels.blocks, part_blocks_)) {}

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t first_block(std::int64_t part) const { return part * part_blocks_; }
  [[nodiscard]] std::int64_t first_group(std::int64_t part) const {
    return first_block(part) / panels_.group_blocks;
  }

  /// From the start of the weight.
  [[nodiscard]] std::int64_t start_of(Piece piece) const {
    return panels_.block_at(piece.panel, first_block(piece.part)) - panels_.header_bytes;
  }

  /// As if the panels had only that part's blocks.
  [[nodiscard]] Panels panels_of(std::int64_t part) const {
    Panels panels = panels_;
    panels.blocks = std::min(part_blocks_, panels.blocks - first_block(part));
    panels.groups = ceil_div(panels.blocks, panels.group_blocks);
    return panels;
  }

  /// Of the pieces' sums.
  [[nodiscard]] std::int64_t bytes_per_row() const {
    return count_ == 1 ? 0 : panels_.count * count_ * std::int64_t{sizeof(Sums)};
  }

  /// Takes all rows' sums over a piece. Returns those over its panel, added in the parts' order, or
  /// nothing if other pieces are still to come.
  [[nodiscard]] std::span<const Sums> join(std::span<const Sums> sums, Piece piece,
                                           Scratch scratch) const {
    if (count_ == 1) {
      return sums;
    }
    const auto kept = [&](std::int64_t part) {
      return std::span(scratch.sums + (piece.panel * count_ + part) * sums.size(), sums.size());
    };
    std::ranges::copy(sums, kept(piece.part).begin());
    const std::atomic_ref arrived(scratch.counters[piece.panel]);
    if (++arrived < count_) {
      return {};
    }
    arrived = 0;
    for (std::int64_t part = 1; part < count_; ++part) {
      add(kept(part), kept(0));
    }
    return kept(0);
  }

 private:
  static constexpr std::int64_t kMostPieces = 32;
  static constexpr std::int64_t kLeastPieceBytes = 32 << 10;

  /// A part starts with a header, if panels have any. So a quantized weight without groups is never
  /// cut, and only such a one has sums that do not start from zero.
  [[nodiscard]] static std::int64_t part_blocks(const Matmul::Problem& problem,
                                                const Panels& panels) {
    const std::int64_t parts =
        std::min(kMostPieces / panels.count, panels.panel_bytes / kLeastPieceBytes);
    if (parts < 2 || problem.rows.experts != 0 || problem.rows.count > kStreamedRows) {
      return panels.blocks;
    }
    const std::int64_t whole = panels.header_bytes == 0 ? 1 : panels.group_blocks;
    return round_up(ceil_div(panels.blocks, parts),
                    std::lcm(whole, Activations<Block>::kChunkBlocks));
  }

  static void add(std::span<const Sums> terms, std::span<Sums> totals) {
    for (std::size_t row = 0; row < totals.size(); ++row) {
      for (std::int64_t lane = 0; lane < kPanelChannels; lane += kStripLanes) {
        add_to(&totals[row].channels[lane], load_strip(&terms[row].channels[lane]));
      }
    }
  }

  const Panels& panels_;
  std::int64_t part_blocks_;
  std::int64_t count_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
