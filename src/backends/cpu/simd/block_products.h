#pragma once

#include "backends/cpu/simd/block_strip.h"
#include "backends/cpu/simd/limbs.h"

// The ways to multiply weights that are decoded in registers. `add` takes one strip of some
// consecutive blocks, which are several only if `kHoldsSums`, and the same `Block`s of the first of
// a few rows. It adds to the rows' sums, which count in `kUnit`s.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Through the register tile, on a decoder's operands.
template <class Decoder>
struct TileProduct {
  using Block = typename Decoder::Block;
  using Word = typename Block::Word;
  static constexpr std::int64_t kCellBytes = Decoder::kCellBytes;
  static constexpr std::int64_t kSteps = Block::kWords / Decoder::kParts;
  static constexpr float kUnit = Decoder::kUnit;
  static constexpr bool kHoldsSums = false;
  static constexpr bool kTakesLongTurns = false;

  /// A single row has too few sums to hide the latency of an addition, so it keeps two sets, for
  /// even and odd words. Floats always do, so that a row's bits do not depend on its neighbours.
  template <int kRows>
  static HWY_INLINE void add(std::span<const Block> run, const auto& weights, Word* sums) {
    const Block* blocks = run.data();
    constexpr int kSets = kRows == 1 || std::is_floating_point_v<Word> ? 2 : 1;
    // Decoding needs some of the registers.
    if constexpr (kSets * kRows < kTileRows) {
      add_sets<kRows, kSets, 0, kSets>(blocks, weights, sums);
    } else {
      add_sets<kRows, kSets, 0, 1>(blocks, weights, sums);
      add_sets<kRows, kSets, 1, 2>(blocks, weights, sums);
    }
  }

 private:
  /// The words of the sets from `kFirst` up to `kEnd`.
  template <int kRows, int kSets, int kFirst, int kEnd>
  static HWY_INLINE void add_sets(const Block* blocks, const auto& weights, Word* sums) {
    constexpr int kBatchWords = 4;
    constexpr std::int64_t kBatches = Block::kWords / kBatchWords;
    std::array<Tile<Word, kRows>, kEnd - kFirst> tiles = {};
    const std::byte* cells = weights.cells();
    for (std::int64_t batch = 0; batch < kBatches; ++batch) {
      if constexpr (kFirst == 0) {
        weights.prefetch_part(batch, kBatches);
      }
      NARROWGAUGE_UNROLL
      for (int word = 0; word < kBatchWords; ++word) {
        if (const int set = word % kSets; kFirst <= set && set < kEnd) {
          const std::byte* step = cells + word / Decoder::kParts * kStepBytes<Decoder>;
          tiles[set - kFirst].add(&blocks->words[batch * kBatchWords + word],
                                  Activations<Block>::kChunkWords,
                                  Decoder::decode(step, word % Decoder::kParts));
          tiles[set - kFirst].settle();
        }
      }
      cells += kBatchWords / Decoder::kParts * kStepBytes<Decoder>;
    }
    constexpr int kTiles = kEnd - kFirst;
    NARROWGAUGE_UNROLL
    for (int index = 0; index < kTiles * kRows; ++index) {
      add_to(sums + index / kTiles * kPanelChannels, tiles[index % kTiles][index / kTiles]);
    }
  }
};

/// Copies a strip of e4m3 as fp16 before it is multiplied. With 256-bit vectors, Zen 3 converts
/// fp16 to floats much faster from memory than from a register.
struct WidenedE4m3Product : TileProduct<FloatDecoder<DType::e4m3>> {
  template <int kRows>
  static HWY_INLINE void add(std::span<const Block> run, BlockStrip<WidenedE4m3Product> weights,
                             Word* sums) {
    TileProduct<FloatDecoder<DType::f16>>::add<kRows>(run, Widened(weights), sums);
  }

 private:
  /// Stands in for a `BlockStrip` of fp16, and goes on prefetching the codes.
  class Widened {
   public:
    HWY_INLINE explicit Widened(BlockStrip<WidenedE4m3Product> codes) : codes_(codes) {
      NARROWGAUGE_UNROLL
      for (std::int64_t cell = 0; cell < std::ssize(halves_); cell += kPanelChannels) {
        store(load_e4m3_halves<false>(codes.cells() + cell), &halves_[cell]);
      }
    }

    [[nodiscard]] const std::byte* cells() const {
      return std::as_bytes(std::span(halves_)).data();
    }

    HWY_INLINE void prefetch_part(std::int64_t part, std::int64_t parts) const {
      codes_.prefetch_part(part, parts);
    }

   private:
    alignas(kCacheLine) std::array<std::uint16_t, kSteps * kPanelChannels> halves_;
    BlockStrip<WidenedE4m3Product> codes_;
  };
};

/// Whether the rows' sums fit the registers too, beside those of a block's integers.
inline constexpr bool kHoldsRunningSums = HWY_TARGET == HWY_AVX3;
/// The rows that share the decoding of a block, if they have one limb.
inline constexpr int kLimbRows = kHoldsRunningSums ? 6 : 4;

/// Through byte products of the codes and the activations' limbs.
template <class Codes, int kLimbs, class Word = float>
struct LimbProduct {
  using Block = LimbBlock<Codes, kLimbs, Word>;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr std::int64_t kSteps = Codes::kColumns / (4 * Codes::kParts);
  static constexpr float kUnit = Codes::kUnit;
  static constexpr bool kHoldsSums = kHoldsRunningSums;
  static constexpr bool kTakesLongTurns = kLimbs == kExactLimbs;

  template <int kRows>
  static HWY_INLINE void add(std::span<const Block> run, BlockStrip<LimbProduct> weights,
                             Word* sums) {
    // Rows share the decoding, as many of them as have their integer sums in registers.
    constexpr int kAtOnce = kRows <= kRowsInRegisters ? kRows : std::gcd(kRows, kRowsInRegisters);
    for (std::int64_t row = 0; row < kRows; row += kAtOnce) {
      add_rows<kAtOnce>({run.data() + row * kRowBlocks, run.size()}, weights,
                        sums + row * kPanelChannels);
    }
  }

 private:
  static constexpr int kRowsInRegisters = kLimbRows / (kLimbs * Codes::Sum::kRegisters);
  static constexpr std::int64_t kRowBlocks = Activations<Block>::kChunkBlocks;

  template <int kRows>
  static HWY_INLINE void add_rows(std::span<const Block> run, BlockStrip<LimbProduct> weights,
                                  Word* sums) {
    std::array<Strip<Word>, kRows> running;
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      running[row] = load_strip(sums + row * kPanelChannels);
    }
    for (const Block& block : run) {
      add_block<kRows>(&block, weights, running);
      weights = weights.next();
    }
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      store_strip(running[row], sums + row * kPanelChannels);
    }
  }

  template <int kRows>
  static HWY_INLINE void add_block(const Block* blocks, BlockStrip<LimbProduct> weights,
                                   std::array<Strip<Word>, kRows>& sums) {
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
      sums[row] = rows[row].added_to(sums[row], blocks[row * kRowBlocks]);
    }
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
