#pragma once

#include <bit>
#include <cstring>
#include <numeric>

#include "backends/cpu/product_kernel.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/tile.h"

// Activations in the form in which a product broadcasts them. A block type holds `kColumns` of one
// row; its `fill` takes them from the input and returns what they add to the start of every sum.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Whether the input is expanded e2m1 whose scales do not change within blocks of `columns`.
[[nodiscard]] inline bool is_scaled_e2m1(const Matmul::Problem& problem, std::int64_t columns) {
  const std::optional<Quantization>& activations = problem.weight.scheme.activations;
  return activations && activations->element == DType::e2m1 &&
         activations->block.columns % columns == 0;
}

/// The input from some column on.
struct InputColumns {
  DType type = DType::f32;
  const std::byte* data = nullptr;
  /// What cannot wait for the epilogue: the scale of a group of columns, and e4m3's unit.
  float factor = 1;
  /// Whether the values are e2m1 codes times a scale that is the same throughout a block.
  bool scaled_e2m1 = false;

  template <std::int64_t kColumns>
  [[nodiscard]] HWY_INLINE std::array<Floats, kColumns / kLanes> values() const {
    std::array<Floats, kColumns / kLanes> vectors = {};
    if constexpr (kColumns < kStripLanes) {
      std::array<std::byte, sizeof(Strip<float>)> padded = {};
      std::memcpy(padded.data(), data, kColumns * element_bytes(type));
      vectors[0] = load_strip_as(type, padded.data())[0] * splat(factor);
    } else {
      for (std::size_t index = 0; index < vectors.size(); index += 2) {
        const Strip<float> strip = load_strip_as(type, data + index * kLanes * element_bytes(type));
        vectors[index] = strip[0] * splat(factor);
        vectors[index + 1] = strip[1] * splat(factor);
      }
    }
    return vectors;
  }

  [[nodiscard]] const std::int8_t* codes() const {
    return reinterpret_cast<const std::int8_t*>(data);
  }
};

/// Activations of any float type, or e4m3, as fp32.
struct FloatBlock {
  using Word = float;
  static constexpr std::int64_t kColumns = kBlockColumns;
  static constexpr std::int64_t kWords = kColumns;

  std::array<Word, kWords> words;

  HWY_INLINE Word fill(const InputColumns& input) {
    const auto values = input.values<kColumns>();
    for (std::int64_t column = 0; column < kColumns; column += kLanes) {
      store(values[column / kLanes], &words[column]);
    }
    return 0;
  }

  [[nodiscard]] HWY_INLINE Word sum() const {
    Floats sums = splat(0.0F);
    for (std::int64_t column = 0; column < kColumns; column += kLanes) {
      sums += load(&words[column]);
    }
    return sum_of(sums);
  }
};

/// int8 activations, in the words that `multiply_add` takes. Where those hold two elements, the
/// columns of a cell go in the order 0, 2, 1, 3, in which `widen_bytes` yields the weights.
struct IntegerBlock {
  using Word = std::int32_t;
  static constexpr std::int64_t kColumns = kBlockColumns;
  static constexpr std::int64_t kWords = kColumns / kElementsPerWord;

  std::array<Word, kWords> words;

  /// Returns what cancels the 128 that the layout adds to each weight.
  HWY_INLINE Word fill(const InputColumns& input) {
    const std::int8_t* codes = input.codes();
    if constexpr (kElementsPerWord == 4) {
      std::memcpy(words.data(), codes, sizeof(words));
    } else {
      const hn::Full128<std::int8_t> bytes;
      const hn::Full128<std::int16_t> shorts;
      const hn::Full128<std::int32_t> quad;
      for (std::int64_t column = 0; column < kColumns; column += 16) {
        const auto pairs = hn::BitCast(shorts, hn::LoadU(bytes, codes + column));
        const auto even = hn::BitCast(quad, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)));
        const auto odd = hn::BitCast(quad, hn::ShiftRight<8>(pairs));
        hn::StoreInterleaved2(even, odd, quad, &words[column / 2]);
      }
    }
    return -128 * std::accumulate(codes, codes + kColumns, 0);
  }
};

/// All rows of a share's input, staged in scratch. They are cut along K into chunks, and a chunk
/// holds its part of every row, so that the rows of a tile are close together at a fixed distance.
template <class Block>
class Activations {
 public:
  using Word = typename Block::Word;
  static constexpr std::int64_t kChunkWords = 256;
  static constexpr std::int64_t kChunkBlocks =
      std::bit_floor(kChunkWords * sizeof(Word) / sizeof(Block));

  [[nodiscard]] static std::int64_t bytes_per_row(const Matmul::Problem& problem) {
    return round_up(row_blocks(problem) * std::int64_t{sizeof(Block)}, kCacheLine) + kCacheLine;
  }

  /// They take the first `bytes_per_row` x rows of the share's scratch.
  explicit Activations(const Share& share)
      : rows_(share.rows),
        blocks_(reinterpret_cast<Block*>(share.staged)),
        starts_(reinterpret_cast<Word*>(blocks_ + rows_ * row_blocks(share.problem))) {}

  /// The same block of the next row is `kChunkBlocks` further on.
  [[nodiscard]] Block& block(std::int64_t row, std::int64_t index) const {
    return blocks_[(index / kChunkBlocks * rows_ + row) * kChunkBlocks + index % kChunkBlocks];
  }

  /// For each row, the value from which its sums start.
  [[nodiscard]] const Word* starts() const { return starts_; }

  HWY_NOINLINE void stage(const Share& share, std::int64_t row) const {
    const Matmul::Problem& problem = share.problem;
    const std::int64_t token = share.source(row);
    const std::byte* values = share.operands.input.values.row(token);
    const DType type = problem.input;
    const std::int64_t group_columns = problem.token_group_columns();
    const bool scaled_e2m1 = is_scaled_e2m1(problem, Block::kColumns);
    std::array<std::byte, Block::kColumns * sizeof(float)> padded = {};
    // Integer sums wrap, so that only the final one has to fit.
    Vector<Word> start = splat(Word{0});
    for (std::int64_t column = 0; column < problem.weight.k; column += Block::kColumns) {
      InputColumns input = {.type = type,
                            .data = values + column * element_bytes(type),
                            .factor = type == DType::e4m3 ? kE4m3Unit : 1,
                            .scaled_e2m1 = scaled_e2m1};
      if (group_columns > 0) {
        const TokenScales& tokens = share.operands.input_scales;
        input.factor *= tokens.scales[token * tokens.token_stride + column / group_columns];
      }
      if (const std::int64_t rest = problem.weight.k - column; rest < Block::kColumns) {
        std::memcpy(padded.data(), input.data, rest * element_bytes(type));
        input.data = padded.data();
      }
      start += splat(block(row, column / Block::kColumns).fill(input));
    }
    starts_[row] = hn::GetLane(start);
  }

 private:
  [[nodiscard]] static std::int64_t row_blocks(const Matmul::Problem& problem) {
    return round_up(ceil_div(problem.weight.k, Block::kColumns), kChunkBlocks);
  }

  std::int64_t rows_;
  Block* blocks_;
  Word* starts_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
