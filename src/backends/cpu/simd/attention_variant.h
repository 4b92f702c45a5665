#pragma once

#include "backends/cpu/simd/cache_blocks.h"
#include "backends/cpu/simd/functions.h"

// `Score` and `Mask`, for both attention kernels.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Where the token with this index is in its text: the same, but for the new tokens of a tree.
[[nodiscard]] inline std::int64_t place_of(const Mask& mask, const Attend::Operands& operands,
                                           std::int64_t sequence, std::int64_t index) {
  const std::int64_t cached = operands.batch.cached[sequence];
  if (mask.custom != Mask::Custom::tree || index < cached) {
    return index;
  }
  return cached + operands.mask.depths[operands.batch.first_token[sequence] + index - cached];
}

/// Where a head's biases start in `ScoreTables::bias`, for the token at this place.
[[nodiscard]] inline std::int32_t bias_origin(const Score& score, const ScoreTables& tables,
                                              std::int64_t head, std::int64_t place) {
  const std::int64_t reach = tables.reach;
  if (score.bias == Score::Bias::by_distance) {
    return static_cast<std::int32_t>(head * (2 * reach + 1) + reach);
  }
  if (score.bias == Score::Bias::by_pair) {
    return static_cast<std::int32_t>((head * reach + place) * reach);
  }
  return static_cast<std::int32_t>(head);
}

/// The places of a query and a key in each lane. The key may lie past its sequence's end.
struct Pairs {
  /// See `bias_origin`.
  Ints origins;
  Ints queries;
  Ints keys;
};

HWY_INLINE Floats with_bias(Floats scores, Score::Bias bias, const ScoreTables& tables,
                            const Pairs& pairs) {
  const auto reach = static_cast<std::int32_t>(tables.reach);
  const Ints distances = pairs.keys - pairs.queries;
  switch (bias) {
    case Score::Bias::none:
      break;
    case Score::Bias::alibi:
      return hn::MulAdd(hn::GatherIndex(kF32, tables.bias, pairs.origins),
                        hn::ConvertTo(kF32, distances), scores);
    case Score::Bias::by_distance: {
      const Ints entries = hn::Min(hn::Max(distances, splat(-reach)), splat(reach));
      return scores + hn::GatherIndex(kF32, tables.bias, pairs.origins + entries);
    }
    case Score::Bias::by_pair: {
      const Ints entries = hn::Min(pairs.keys, splat(reach - 1));
      return scores + hn::GatherIndex(kF32, tables.bias, pairs.origins + entries);
    }
  }
  return scores;
}

struct KeyRun {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// The keys that a new token's window and extent let through, sink tokens aside. In a tree, the
/// window is that of the root, and the rest of it is a pattern.
[[nodiscard]] inline KeyRun run_of(const Mask& mask, const Attend::Operands& operands,
                                   std::int64_t token) {
  const BatchTables& batch = operands.batch;
  const std::int32_t sequence = batch.sequence_of[token];
  const std::int64_t index = index_in_sequence(batch, token);
  const std::int64_t length = index + batch.first_token[sequence + 1] - token;
  const std::int64_t first =
      mask.first_key(mask.custom == Mask::Custom::tree ? batch.cached[sequence] : index);
  switch (mask.extent) {
    case Mask::Extent::causal:
      break;
    case Mask::Extent::prefix:
      return {first,
              std::clamp<std::int64_t>(operands.mask.prefix_lengths[sequence], index + 1, length)};
    case Mask::Extent::all:
      return {first, length};
    case Mask::Extent::cross:
      return {first, batch.cached[sequence]};
  }
  return {first, index + 1};
}

/// The sink tokens that `run` does not already hold.
[[nodiscard]] inline KeyRun sinks_before(const Mask& mask, const KeyRun& run) {
  return {.begin = 0, .end = std::min(mask.sink_tokens, run.begin)};
}

/// Which keys of a block the patterns let one query see. Bit b is for the block's key b.
class BlockPattern {
 public:
  static_assert(kMaxBlockKeys == 64);

  BlockPattern(const Mask& mask, const Attend::Operands& operands, const KeyRun& block)
      : mask_(mask), operands_(operands), block_(block) {}

  [[nodiscard]] std::uint64_t of(std::int64_t token, std::int64_t head) const {
    const std::int32_t sequence = operands_.batch.sequence_of[token];
    const std::int64_t cached = operands_.batch.cached[sequence];
    const bool is_tree = mask_.custom == Mask::Custom::tree;
    std::uint64_t bits = kAll >> (kMaxBlockKeys - (block_.end - block_.begin));
    if (mask_.padded) {
      bits &= bits_from(operands_.mask.padding, sequence, block_.begin);
    }
    if (mask_.custom != Mask::Custom::none) {
      bits &= bits_from(operands_.mask.custom, token, block_.begin - (is_tree ? cached : 0));
    }
    if (!mask_.window && !mask_.sparsity) {
      return bits;
    }
    const std::int64_t index = index_in_sequence(operands_.batch, token);
    const Query query = {sequence, head, place_of(mask_, operands_, sequence, index)};
    if (is_tree && (block_.end > cached || block_.begin < mask_.first_key(query.place))) {
      return bits & bits_by_place(query);
    }
    return mask_.sparsity ? bits & sparse_bits(*mask_.sparsity, query) : bits;
  }

 private:
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  struct Query {
    std::int64_t sequence = 0;
    std::int64_t head = 0;
    std::int64_t place = 0;
  };

  /// Bits before a row are set, and those after it clear.
  [[nodiscard]] static std::uint64_t bits_from(const BitRows& bits, std::int64_t row,
                                               std::int64_t first) {
    const auto word = [&](std::int64_t index) -> std::uint64_t {
      if (index < 0) {
        return ~std::uint32_t{0};
      }
      return index < bits.row_words ? bits.row(row)[index] : 0;
    };
    const std::int64_t index = first >> 5;
    const std::int64_t shift = first & 31;
    return word(index) >> shift | (word(index + 1) | word(index + 2) << 32) << (32 - shift);
  }

  /// `block` is one of the sparsity's own.
  [[nodiscard]] static bool sees(const BlockSparsity& sparsity, const Query& query,
                                 std::int64_t block) {
    return query.place / sparsity.block_tokens - block < sparsity.local_blocks ||
           (block + query.head * sparsity.head_step + 1) % sparsity.stride == 0;
  }

  [[nodiscard]] std::uint64_t sparse_bits(const BlockSparsity& sparsity, const Query& query) const {
    const std::int64_t size = sparsity.block_tokens;
    std::uint64_t bits = 0;
    for (std::int64_t block = block_.begin / size; block * size < block_.end; ++block) {
      const std::uint64_t onwards = kAll << std::max<std::int64_t>(0, block * size - block_.begin);
      bits = sees(sparsity, query, block) ? bits | onwards : bits & ~onwards;
    }
    return bits;
  }

  /// The window and the sparsity a key at a time, for the few blocks at the ends of a tree's run.
  [[nodiscard]] std::uint64_t bits_by_place(const Query& query) const {
    const std::optional<BlockSparsity>& sparsity = mask_.sparsity;
    const std::int64_t first_in_window = mask_.first_key(query.place);
    std::uint64_t bits = 0;
    for (std::int64_t key = block_.begin; key < block_.end; ++key) {
      const std::int64_t place = place_of(mask_, operands_, query.sequence, key);
      const bool in_window = place < mask_.sink_tokens || place >= first_in_window;
      if (in_window && (!sparsity || sees(*sparsity, query, place / sparsity->block_tokens))) {
        bits |= std::uint64_t{1} << (key - block_.begin);
      }
    }
    return bits;
  }

  const Mask& mask_;
  const Attend::Operands& operands_;
  KeyRun block_;
};

/// Hides each score whose lane of `words` lacks the one bit in its lane of `bits`.
HWY_INLINE Floats where_set(Floats scores, Ints words, Ints bits) {
  return hn::IfThenElse(hn::RebindMask(kF32, hn::TestBit(words, bits)), scores, splat(-kInfinity));
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
