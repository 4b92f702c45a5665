#pragma once

#include "backends/cpu/simd/limbs.h"

// The ways to multiply a block of weights that is decoded in registers. `add` takes one strip of it
// and the same `Block` of a few rows, and adds to their sums, which count in `kUnit`s.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// One strip of one block of the weight.
template <class Product>
struct BlockStrip {
  static constexpr std::int64_t kBlockBytes = Product::kSteps * kStepBytes<Product>;

  const std::byte* block;
  std::int64_t strip;

  [[nodiscard]] const std::byte* cells() const {
    return block + strip * kStripLanes * Product::kCellBytes;
  }

  /// Prefetches one of `parts` equal parts of this strip's share of the stream.
  HWY_INLINE void prefetch_part(std::int64_t part, std::int64_t parts) const {
    const std::int64_t bytes = kBlockBytes / kPanelStrips / parts;
    prefetch(block, kPrefetchDistance + (strip * parts + part) * bytes, bytes);
  }
};

/// Through the register tile, on a decoder's operands.
template <class Decoder>
struct TileProduct {
  using Block = typename Decoder::Block;
  using Word = typename Block::Word;
  static constexpr std::int64_t kCellBytes = Decoder::kCellBytes;
  static constexpr std::int64_t kSteps = Block::kWords / Decoder::kParts;
  static constexpr float kUnit = Decoder::kUnit;

  template <int kRows>
  static HWY_INLINE void add(const Block* blocks, BlockStrip<TileProduct> weights, Word* sums) {
    // A single row has too few sums to hide the latency of an addition, so it keeps two sets.
    constexpr int kSets = kRows == 1 ? 2 : 1;
    constexpr int kBatchWords = 4;
    constexpr std::int64_t kBatches = Block::kWords / kBatchWords;
    std::array<Tile<Word, kRows>, kSets> tiles = {};
    const std::byte* cells = weights.cells();
    for (std::int64_t batch = 0; batch < kBatches; ++batch) {
      weights.prefetch_part(batch, kBatches);
      NARROWGAUGE_UNROLL
      for (int word = 0; word < kBatchWords; ++word) {
        const std::byte* step = cells + word / Decoder::kParts * kStepBytes<Decoder>;
        tiles[word % kSets].add(&blocks->words[batch * kBatchWords + word],
                                Activations<Block>::kChunkWords,
                                Decoder::decode(step, word % Decoder::kParts));
        tiles[word % kSets].settle();
      }
      cells += kBatchWords / Decoder::kParts * kStepBytes<Decoder>;
    }
    NARROWGAUGE_UNROLL
    for (int index = 0; index < kSets * kRows; ++index) {
      add_to(sums + index / kSets * kPanelChannels, tiles[index % kSets][index / kSets]);
    }
  }
};

/// Through byte products of the codes and the activations' limbs.
template <class Codes, int kLimbs, class Word = float>
struct LimbProduct {
  using Block = LimbBlock<Codes, kLimbs, Word>;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr std::int64_t kSteps = Codes::kColumns / (4 * Codes::kParts);
  static constexpr float kUnit = Codes::kUnit;

  template <int kRows>
  static HWY_INLINE void add(const Block* blocks, BlockStrip<LimbProduct> weights, Word* sums) {
    // Rows share the decoding, as many of them as have their sums in eight registers.
    constexpr int kAtOnce = kRows <= kRowsInRegisters ? kRows : std::gcd(kRows, kRowsInRegisters);
    for (std::int64_t row = 0; row < kRows; row += kAtOnce) {
      add_rows<kAtOnce>(blocks + row * kRowBlocks, weights, sums + row * kPanelChannels);
    }
  }

 private:
  static constexpr int kRowsInRegisters = 4 / (kLimbs * Codes::Sum::kRegisters);
  static constexpr std::int64_t kRowBlocks = Activations<Block>::kChunkBlocks;

  template <int kRows>
  static HWY_INLINE void add_rows(const Block* blocks, BlockStrip<LimbProduct> weights,
                                  Word* sums) {
    std::array<LimbSums<Codes, kLimbs>, kRows> rows = {};
    NARROWGAUGE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      weights.prefetch_part(step, kSteps);
      const Strip<std::int32_t> cells =
          load_cells(weights.cells() + step * kStepBytes<LimbProduct>);
      NARROWGAUGE_UNROLL
      for (int part = 0; part < Codes::kParts; ++part) {
        const Strip<std::int32_t> codes = {Codes::bytes(cells[0], part),
                                           Codes::bytes(cells[1], part)};
        NARROWGAUGE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          rows[row].add(blocks[row * kRowBlocks], step * Codes::kParts + part, codes);
        }
      }
    }
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      rows[row].add_to_row(blocks[row * kRowBlocks], sums + row * kPanelChannels);
    }
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
