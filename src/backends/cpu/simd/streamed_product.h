#pragma once

#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/panel_parts.h"
#include "backends/cpu/simd/panel_stream.h"

// The product that streams through whole panels and decodes them in registers, for a few rows at a
// time.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// While a task has `kWideRows` left, a pass serves so many instead.
template <class Product, int kWideRows>
class StreamedProduct {
 public:
  using Block = typename Product::Block;
  using Word = typename Block::Word;

  [[nodiscard]] static ProductLoop::Needs needs(const Matmul::Problem& problem) {
    const Panels panels(problem.weight);
    return {.bytes_per_row =
                bytes_before_pieces(problem, panels) + Parts(problem, panels).bytes_per_row(),
            .streams = true};
  }

  explicit StreamedProduct(const Share& share)
      : share_(share),
        rows_(share.rows),
        panels_(share.panels),
        parts_(share.problem, share.panels),
        bundles_(bundles_of(panels_.count, ceil_div(share.threads, parts_.count()))),
        weight_(share.weight()),
        activations_(share),
        input_sums_(input_sums_of(share)),
        piece_scratch_(piece_scratch_of(share)),
        finisher_(share) {}

  void stage(std::int64_t row) const {
    activations_.stage(share_, row);
    if constexpr (kTakesZeros<Block>) {
      if (panels_.zero_points != ZeroPoints::none) {
        sum_inputs(row);
      }
    }
  }

  [[nodiscard]] std::int64_t tasks() const {
    return ceil_div(rows_, kBandRows) * parts_.count() * bundles_;
  }

  void run(std::int64_t task, std::byte* /*workspace*/) const {
    const Piece bundle = {.panel = task % bundles_, .part = task / bundles_ % parts_.count()};
    const std::int64_t first = task / bundles_ / parts_.count() * kBandRows;
    const std::int64_t end = std::min(rows_, first + kBandRows);
    std::int64_t row = first;
    for (; row + kWideRows <= end; row += kWideRows) {
      pass<kWideRows>(row, bundle);
    }
    for (; row < end; row += kStreamedRows) {
      with_constant<kStreamedRows>(std::min<std::int64_t>(kStreamedRows, end - row),
                                   [&](auto rows) { pass<rows>(row, bundle); });
    }
  }

 private:
  using Parts = PanelParts<Block>;
  using Piece = typename Parts::Piece;

  static constexpr std::int64_t kTurnBlocks =
      ceil_div(BlockStrip<Product>::kTurnBytes, BlockStrip<Product>::kBlockBytes);
  static_assert(Activations<Block>::kChunkBlocks % kTurnBlocks == 0);
  /// The rows of a task. They and its panels stay in the L2 cache.
  static constexpr std::int64_t kBandRows = 72;
  static_assert(kBandRows % kWideRows == 0);

  /// A task takes a bundle of panels, from places far apart in the weight. Bundles have fewer than
  /// `kStreams` if that keeps more threads busy without giving any thread more bundles.
  [[nodiscard]] static std::int64_t bundles_of(std::int64_t panels, std::int64_t threads) {
    const std::int64_t most_bundles = round_up(ceil_div(panels, kStreams), threads);
    const std::int64_t streams = ceil_div(panels, most_bundles);
    return ceil_div(panels, streams);
  }

  /// The scratch holds the activations, then their sums, and then those of the pieces.
  [[nodiscard]] static std::int64_t bytes_before_pieces(const Matmul::Problem& problem,
                                                        const Panels& panels) {
    const std::int64_t input_sums = panels.zero_points == ZeroPoints::none ? 0 : panels.groups;
    return Activations<Block>::bytes_per_row(problem) +
           round_up(input_sums * std::int64_t{sizeof(Word)}, kCacheLine);
  }

  [[nodiscard]] static InputSums<Word> input_sums_of(const Share& share) {
    std::byte* start = share.staged + share.rows * Activations<Block>::bytes_per_row(share.problem);
    return {.first = reinterpret_cast<Word*>(start), .group_stride = share.rows};
  }

  [[nodiscard]] static typename Parts::Scratch piece_scratch_of(const Share& share) {
    std::byte* start = share.staged + share.rows * bytes_before_pieces(share.problem, share.panels);
    return {.sums = reinterpret_cast<PanelSums<Word>*>(start), .counters = share.counters};
  }

  void sum_inputs(std::int64_t row) const {
    for (std::int64_t group = 0, block = 0; group < panels_.groups; ++group) {
      Word sum = 0;
      for (; block < panels_.group_end(group); ++block) {
        sum += activations_.block(row, block).sum();
      }
      input_sums_.of_group(group)[row] = sum;
    }
  }

  /// `bundle` is its first piece.
  template <int kRows>
  HWY_NOINLINE void pass(std::int64_t first_row, Piece bundle) const {
    // Stores through vectors may alias anything, so members would be read again after each.
    const Panels panels = parts_.panels_of(bundle.part);
    const std::int64_t first_block = parts_.first_block(bundle.part);
    const Activations<Block> activations = activations_;
    const InputSums<Word> input_sums = input_sums_.from(first_row, parts_.first_group(bundle.part));

    std::array<PanelStream<Product, kRows>, kStreams> all_streams;
    const auto streams =
        std::span(all_streams).first(ceil_div(panels.count - bundle.panel, bundles_));
    for (Piece piece = bundle; auto& stream : streams) {
      stream.open(panels, weight_ + parts_.start_of(piece), activations.starts() + first_row);
      piece.panel += bundles_;
    }
    for (std::int64_t block = 0; block < panels.blocks; block += kTurnBlocks) {
      const std::span<const Block> turn(&activations.block(first_row, first_block + block),
                                        std::min(kTurnBlocks, panels.blocks - block));
      for (auto& stream : streams) {
        stream.advance(panels, turn, input_sums);
      }
    }
    for (Piece piece = bundle; const auto& stream : streams) {
      if (const auto totals = parts_.join(stream.totals(), piece, piece_scratch_);
          !totals.empty()) {
        finisher_.finish<Word>(totals, first_row, piece.panel);
      }
      piece.panel += bundles_;
    }
  }

  const Share& share_;
  std::int64_t rows_;
  Panels panels_;
  Parts parts_;
  std::int64_t bundles_;
  const std::byte* weight_;
  Activations<Block> activations_;
  InputSums<Word> input_sums_;
  typename Parts::Scratch piece_scratch_;
  Finisher finisher_;
};

template <class Product, int kWideRows = kStreamedRows>
[[nodiscard]] const ProductLoop& streamed_loop() {
  return LoopOf<StreamedProduct<Product, kWideRows>>::instance();
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
