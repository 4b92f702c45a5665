#pragma once

#include <atomic>

#include "backends/cpu/simd/block_products.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/group_header.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

template <class Block>
inline constexpr bool kTakesZeros = !std::is_same_v<Block, IntegerBlock>;

/// The sum of each row's activations in each group, which is what a zero point multiplies.
template <class Word>
struct InputSums {
  Word* first = nullptr;
  std::int64_t group_stride = 0;

  [[nodiscard]] InputSums from(std::int64_t row, std::int64_t group) const {
    return {of_group(group) + row, group_stride};
  }
  [[nodiscard]] Word* of_group(std::int64_t group) const { return first + group * group_stride; }
};

/// Reads one panel front to back, and keeps the sums of `kRows` rows over it. Scales and zero
/// points are applied to the sums of a group, not to each weight.
template <class Product, int kRows>
class PanelStream {
 public:
  using Block = typename Product::Block;
  using Word = typename Block::Word;
  using RowSums = std::array<PanelSums<Word>, kRows>;

  /// `starts` are the values from which the rows' totals start.
  HWY_INLINE void open(const Panels& panels, const std::byte* panel, const Word* starts) {
    // Later turns are prefetched by the ones before them.
    prefetch(panel, 0, Weights::kTurnBytes);
    place_ = start_of(panels, 0, panel);
    for (int row = 0; row < kRows; ++row) {
      fill_panel(Word{0}, sums_[row].channels.data());
      fill_panel(starts[row], totals_[row].channels.data());
    }
  }

  /// Multiplies the next blocks with `inputs`, which are those of the first row.
  HWY_INLINE void advance(const Panels& panels, std::span<const Block> inputs,
                          InputSums<Word> input_sums) {
    // Stores through vectors may alias anything, so a member would be read again after each.
    Place place = place_;
    while (!inputs.empty()) {
      const auto run = inputs.first(std::min(std::ssize(inputs), place.blocks_left));
      add_run(run, place.cells);
      inputs = inputs.subspan(run.size());
      place.cells += std::ssize(run) * Weights::kBlockBytes;
      place.blocks_left -= std::ssize(run);
      if (place.blocks_left == 0) {
        if (kTakesZeros<Block> && panels.zero_points != ZeroPoints::none) {
          add_zeros(panels, place.header, input_sums.of_group(place.group));
        }
        close_group(panels, place.header);
        if (place.group + 1 < panels.groups) {
          place = start_of(panels, place.group + 1, place.cells);
        }
      }
    }
    place_ = place;
  }

  [[nodiscard]] const RowSums& totals() const { return totals_; }

 private:
  using Weights = BlockStrip<Product>;

  struct Place {
    std::int64_t group;
    const std::byte* header;
    /// The next block, and how many the group has from there on.
    const std::byte* cells;
    std::int64_t blocks_left;
  };

  [[nodiscard]] static HWY_INLINE Place start_of(const Panels& panels, std::int64_t group,
                                                 const std::byte* header) {
    // Most headers fit two lines, and a loop over those would cost small groups 5%.
    constexpr std::int64_t kUsualBytes = 2 * kCacheLine;
    prefetch(header, Weights::kTurnBytes, kUsualBytes);
    if (panels.header_bytes > kUsualBytes) [[unlikely]] {
      prefetch(header, Weights::kTurnBytes + kUsualBytes, panels.header_bytes - kUsualBytes);
    }
    return {.group = group,
            .header = header,
            .cells = header + panels.header_bytes,
            .blocks_left = panels.group_end(group) - group * panels.group_blocks};
  }

  HWY_INLINE void add_run(std::span<const Block> run, const std::byte* cells) {
    if constexpr (Product::kHoldsSums) {
      add_blocks(run, cells);
    } else {
      for (const Block& block : run) {
        add_blocks({&block, 1}, cells);
        cells += Weights::kBlockBytes;
      }
    }
  }

  HWY_INLINE void add_blocks(std::span<const Block> run, const std::byte* cells) {
    for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
      // Keeps the compiler from saving broadcast activations on the stack for the next strip, which
      // costs more than broadcasting them again.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      const Weights weights = {.block = cells, .strip = strip};
      Product::template add<kRows>(run, weights, &sums_[0].channels[strip * kStripLanes]);
    }
  }

  /// Takes integer zero points out of a group's sums, and adds offsets to the totals.
  HWY_INLINE void add_zeros(const Panels& panels, const std::byte* header, const Word* input_sums) {
    constexpr auto kPerUnit = static_cast<Word>(1 / Product::kUnit);
    for (std::int64_t lane = 0; lane < kPanelChannels; lane += kStripLanes) {
      const GroupHeader terms(panels, header, lane);
      const Strip<Word> zeros = times(terms.zeros<Word>(), splat_strip(-kPerUnit));
      for (int row = 0; row < kRows; ++row) {
        add_to(&sums_[row].channels[lane], times(zeros, splat_strip(input_sums[row])));
      }
      if constexpr (std::is_same_v<Word, float>) {
        const Strip<float> offsets = terms.offsets();
        for (int row = 0; row < kRows; ++row) {
          add_to(&totals_[row].channels[lane], times(offsets, splat_strip(input_sums[row])));
        }
      }
    }
  }

  /// Moves a group's sums into the totals, and leaves zeros.
  HWY_INLINE void close_group(const Panels& panels, const std::byte* header) {
    std::array<Strip<Word>, kPanelStrips> scales;
    NARROWGAUGE_UNROLL
    for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
      scales[strip] = GroupHeader(panels, header, strip * kStripLanes).scales<Word>();
    }
    for (int row = 0; row < kRows; ++row) {
      for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
        const std::int64_t lane = strip * kStripLanes;
        const Strip<Word> sums = in_units<Product>(load_strip(&sums_[row].channels[lane]));
        add_to(&totals_[row].channels[lane], times(sums, scales[strip]));
      }
      fill_panel(Word{0}, sums_[row].channels.data());
    }
  }

  /// Of the open group, and of all before it.
  RowSums sums_;
  RowSums totals_;
  Place place_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
