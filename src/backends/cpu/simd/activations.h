#pragma once

#include <cstring>
#include <numeric>

#include "backends/cpu/panels.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/tile.h"
#include "ops/kernel.h"

// Activations in the form in which a product broadcasts them. A block type holds 32 columns of one
// row; its `fill` takes them from the input and returns what they add to the start of every sum.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Activations of any float type, or e4m3, as fp32.
struct FloatBlock {
  using Word = float;
  static constexpr std::int64_t kWords = kBlockColumns;

  std::array<Word, kWords> words;

  HWY_INLINE Word fill(DType type, const std::byte* values) {
    for (std::int64_t column = 0; column < kBlockColumns; column += kStripLanes) {
      store_strip(load_strip_as(type, values + column * element_bytes(type)), &words[column]);
    }
    return 0;
  }
};

/// int8 activations, in the words that `multiply_add` takes. Where those hold two elements, the
/// columns of a cell go in the order 0, 2, 1, 3, in which `widen_bytes` yields the weights.
struct IntegerBlock {
  using Word = std::int32_t;
  static constexpr std::int64_t kWords = kBlockColumns / kElementsPerWord;

  std::array<Word, kWords> words;

  /// Returns what cancels the 128 that the layout adds to each weight.
  HWY_INLINE Word fill(DType /*type*/, const std::byte* values) {
    const auto* codes = reinterpret_cast<const std::int8_t*>(values);
    if constexpr (kElementsPerWord == 4) {
      std::memcpy(words.data(), codes, sizeof(words));
    } else {
      const hn::Full128<std::int8_t> bytes;
      const hn::Full128<std::int16_t> shorts;
      const hn::Full128<std::int32_t> quad;
      for (std::int64_t column = 0; column < kBlockColumns; column += 16) {
        const auto pairs = hn::BitCast(shorts, hn::LoadU(bytes, codes + column));
        const auto even = hn::BitCast(quad, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)));
        const auto odd = hn::BitCast(quad, hn::ShiftRight<8>(pairs));
        hn::StoreInterleaved2(even, odd, quad, &words[column / 2]);
      }
    }
    return -128 * std::accumulate(codes, codes + kBlockColumns, 0);
  }
};

/// All rows of a product's input, staged in scratch. They are cut along K into chunks, and a chunk
/// holds its part of every row, so that the rows of a tile are close together at a fixed distance.
template <class Block>
class Activations {
 public:
  using Word = typename Block::Word;
  static constexpr std::int64_t kChunkWords = 256;
  static constexpr std::int64_t kChunkBlocks = kChunkWords * sizeof(Word) / sizeof(Block);
  static_assert(kChunkWords * sizeof(Word) % sizeof(Block) == 0);

  [[nodiscard]] static std::int64_t bytes(const Matmul::Problem& problem) {
    const std::int64_t chunks = ceil_div(problem.weight.k, kChunkBlocks * kBlockColumns);
    return starts_bytes(problem) + chunks * problem.rows.count * kChunkWords * kWordBytes;
  }

  /// Stages the input into the first `bytes(problem)` of the scratch.
  Activations(const Matmul::Problem& problem, const Matrix& input, const Execution& execution)
      : rows_(problem.rows.count),
        starts_(reinterpret_cast<Word*>(execution.scratch)),
        blocks_(reinterpret_cast<Block*>(execution.scratch + starts_bytes(problem))) {
    parallel_stream(execution.hardware.processors, rows_, [&](std::int64_t row) {
      stage(row, problem.input, input.row(row), problem.weight.k);
    });
  }

  /// The same block of the next row is `kChunkBlocks` further on.
  [[nodiscard]] Block& block(std::int64_t row, std::int64_t index) const {
    return blocks_[(index / kChunkBlocks * rows_ + row) * kChunkBlocks + index % kChunkBlocks];
  }

  /// The value from which the sums of a row start.
  [[nodiscard]] Word start(std::int64_t row) const { return starts_[row]; }

 private:
  static constexpr std::int64_t kWordBytes = sizeof(Word);

  [[nodiscard]] static std::int64_t starts_bytes(const Matmul::Problem& problem) {
    return round_up(problem.rows.count * kWordBytes, kCacheLine);
  }

  void stage(std::int64_t row, DType type, const std::byte* values, std::int64_t columns) const {
    const std::int64_t block_bytes = kBlockColumns * element_bytes(type);
    const std::int64_t whole_blocks = columns / kBlockColumns;
    // Integer sums wrap, so that only the final one has to fit.
    Vector<Word> start = splat(Word{0});
    for (std::int64_t index = 0; index < whole_blocks; ++index) {
      start += splat(block(row, index).fill(type, values + index * block_bytes));
    }
    if (const std::int64_t rest = columns % kBlockColumns; rest > 0) {
      std::array<std::byte, kBlockColumns * sizeof(float)> padded = {};
      std::memcpy(padded.data(), values + whole_blocks * block_bytes, rest * element_bytes(type));
      start += splat(block(row, whole_blocks).fill(type, padded.data()));
    }
    starts_[row] = hn::GetLane(start);
  }

  std::int64_t rows_;
  Word* starts_;
  Block* blocks_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
