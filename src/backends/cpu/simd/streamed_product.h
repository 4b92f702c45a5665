#pragma once

#include <atomic>

#include "backends/cpu/simd/block_products.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/group_header.h"
#include "backends/cpu/simd/kernels.h"

// The product that streams through whole panels and decodes them in registers, for a few rows at a
// time. Scales and zero points are applied to the sums of a group, not to each weight.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// The rows that one pass over a panel serves.
inline constexpr int kStreamedRows = 4;

/// While a task has `kWideRows` left, a pass serves so many instead.
template <class Product, int kWideRows>
class StreamedProduct {
 public:
  using Block = typename Product::Block;
  using Word = typename Block::Word;

  [[nodiscard]] static ProductLoop::Needs needs(const Matmul::Problem& problem) {
    const Panels panels(problem.weight);
    const std::int64_t input_sums = panels.zero_points == ZeroPoints::none ? 0 : panels.groups;
    return {.bytes_per_row = Activations<Block>::bytes_per_row(problem) +
                             round_up(input_sums * std::int64_t{sizeof(Word)}, kCacheLine),
            .streams = true};
  }

  explicit StreamedProduct(const Share& share)
      : share_(share),
        rows_(share.rows),
        panels_(share.panels),
        weight_(share.weight()),
        activations_(share),
        input_sums_(reinterpret_cast<Word*>(
            share.staged + share.rows * Activations<Block>::bytes_per_row(share.problem))),
        finisher_(share) {}

  void stage(std::int64_t row) const {
    activations_.stage(share_, row);
    if constexpr (kTakesZeros) {
      if (panels_.zero_points != ZeroPoints::none) {
        sum_inputs(row);
      }
    }
  }

  [[nodiscard]] std::int64_t tasks() const { return ceil_div(rows_, kBandRows) * pairs(); }

  void run(std::int64_t task, std::byte* /*workspace*/) const {
    const std::int64_t first = task / pairs() * kBandRows;
    const std::int64_t end = std::min(rows_, first + kBandRows);
    std::int64_t row = first;
    for (; row + kWideRows <= end; row += kWideRows) {
      pass<kWideRows>(row, task % pairs());
    }
    for (; row < end; row += kStreamedRows) {
      with_constant<kStreamedRows>(std::min<std::int64_t>(kStreamedRows, end - row),
                                   [&](auto rows) { pass<rows>(row, task % pairs()); });
    }
  }

 private:
  /// A core reads faster from two places at once than from one, so a task takes a panel from each
  /// half of the weight.
  static constexpr std::int64_t kStreams = 2;
  static constexpr std::int64_t kBlockBytes = BlockStrip<Product>::kBlockBytes;
  /// The streams take turns by runs. Shorter ones can cost a fifth of the memory's speed.
  static constexpr std::int64_t kRunBlocks = ceil_div(kPrefetchDistance, kBlockBytes);
  /// The rows of a task. They and its panels stay in the L2 cache.
  static constexpr std::int64_t kBandRows = 72;
  static_assert(kBandRows % kWideRows == 0);
  static constexpr bool kTakesZeros = !std::is_same_v<Block, IntegerBlock>;

  template <int kRows>
  using RowSums = std::array<PanelSums<Word>, kRows>;

  [[nodiscard]] std::int64_t pairs() const { return ceil_div(panels_.count, kStreams); }

  /// The sum of a row's activations in a group, which is what a zero point multiplies.
  [[nodiscard]] Word& input_sum(std::int64_t row, std::int64_t group) const {
    return input_sums_[group * rows_ + row];
  }

  void sum_inputs(std::int64_t row) const {
    for (std::int64_t group = 0, block = 0; group < panels_.groups; ++group) {
      Word sum = 0;
      for (; block < panels_.group_end(group); ++block) {
        sum += activations_.block(row, block).sum();
      }
      input_sum(row, group) = sum;
    }
  }

  template <int kRows>
  HWY_NOINLINE void pass(std::int64_t first_row, std::int64_t pair) const {
    const std::int64_t streams = ceil_div(panels_.count - pair, pairs());
    std::array<RowSums<kRows>, kStreams> totals;
    std::array<RowSums<kRows>, kStreams> sums = {};
    for (auto& panel : totals) {
      for (int row = 0; row < kRows; ++row) {
        panel[row].channels.fill(activations_.start(first_row + row));
      }
    }
    // Stores through vectors may alias anything, so members would be read again after each.
    const Panels panels = panels_;
    const Activations<Block> activations = activations_;
    const std::int64_t stream_bytes = pairs() * panels.panel_bytes;
    const std::byte* cells = weight_ + panels.scales_at(pair, 0);
    for (std::int64_t group = 0, block = 0; group < panels.groups; ++group) {
      const std::byte* header = cells;
      cells += panels.header_bytes;
      for (const std::int64_t end = panels.group_end(group); block < end;) {
        const std::span<const Block> run(&activations.block(first_row, block),
                                         run_blocks(block, end));
        for (std::int64_t stream = 0; stream < streams; ++stream) {
          add_run<kRows>(run, cells + stream * stream_bytes, sums[stream][0].channels.data());
        }
        block += std::ssize(run);
        cells += std::ssize(run) * kBlockBytes;
      }
      for (std::int64_t stream = 0; stream < streams; ++stream) {
        prefetch(cells + stream * stream_bytes, kPrefetchDistance, panels.header_bytes);
        for (std::int64_t lane = 0; lane < kPanelChannels; lane += kStripLanes) {
          const GroupHeader terms(panels, header + stream * stream_bytes, lane);
          Word* strip_sums = &sums[stream][0].channels[lane];
          Word* strip_totals = &totals[stream][0].channels[lane];
          if (kTakesZeros && panels.zero_points != ZeroPoints::none) {
            add_zeros<kRows>(terms, &input_sum(first_row, group), strip_sums, strip_totals);
          }
          close_group<kRows>(terms, strip_sums, strip_totals);
        }
      }
    }
    for (std::int64_t stream = 0; stream < streams; ++stream) {
      finisher_.finish<Word>(totals[stream], first_row, pair + stream * pairs());
    }
  }

  /// A run stays within a group of the weight and a chunk of the activations.
  [[nodiscard]] static std::int64_t run_blocks(std::int64_t block, std::int64_t group_end) {
    static_assert(Activations<Block>::kChunkBlocks % kRunBlocks == 0);
    return std::min(kRunBlocks - block % kRunBlocks, group_end - block);
  }

  template <int kRows>
  static HWY_INLINE void add_run(std::span<const Block> run, const std::byte* cells, Word* sums) {
    if constexpr (Product::kHoldsSums) {
      add_blocks<kRows>(run, cells, sums);
    } else {
      for (const Block& block : run) {
        add_blocks<kRows>({&block, 1}, cells, sums);
        cells += kBlockBytes;
      }
    }
  }

  template <int kRows>
  static HWY_INLINE void add_blocks(std::span<const Block> run, const std::byte* cells,
                                    Word* sums) {
    for (std::int64_t strip = 0; strip < kPanelStrips; ++strip) {
      // Keeps the compiler from saving broadcast activations on the stack for the next strip, which
      // costs more than broadcasting them again.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      Product::template add<kRows>(run, {cells, strip}, sums + strip * kStripLanes);
    }
  }

  /// Takes integer zero points out of a group's sums, and adds offsets to the totals.
  template <int kRows>
  static HWY_INLINE void add_zeros(const GroupHeader& terms, const Word* input_sums, Word* sums,
                                   Word* totals) {
    constexpr auto kPerUnit = static_cast<Word>(1 / Product::kUnit);
    const Strip<Word> zeros = times(terms.zeros<Word>(), splat_strip(-kPerUnit));
    for (std::int64_t row = 0; row < kRows; ++row) {
      add_to(sums + row * kPanelChannels, times(zeros, splat_strip(input_sums[row])));
    }
    if constexpr (std::is_same_v<Word, float>) {
      const Strip<float> offsets = terms.offsets();
      for (std::int64_t row = 0; row < kRows; ++row) {
        add_to(totals + row * kPanelChannels, times(offsets, splat_strip(input_sums[row])));
      }
    }
  }

  /// Moves a group's sums into the totals, and leaves zeros.
  template <int kRows>
  static HWY_INLINE void close_group(const GroupHeader& terms, Word* sums, Word* totals) {
    const Strip<Word> scales = terms.scales<Word>();
    for (std::int64_t at = 0; at < kRows * kPanelChannels; at += kPanelChannels) {
      add_to(totals + at, times(in_units<Product>(load_strip(sums + at)), scales));
      store_strip(splat_strip(Word{0}), sums + at);
    }
  }

  const Share& share_;
  std::int64_t rows_;
  Panels panels_;
  const std::byte* weight_;
  Activations<Block> activations_;
  Word* input_sums_;
  Finisher finisher_;
};

template <class Product, int kWideRows = kStreamedRows>
[[nodiscard]] const ProductLoop& streamed_loop() {
  return LoopOf<StreamedProduct<Product, kWideRows>>::instance();
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
