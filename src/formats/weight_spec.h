#pragma once

#include <cstdint>

#include "narrowgauge/quantized_weight.h"

namespace narrowgauge {

inline constexpr std::int64_t kWideScaleChannels = 128;

/// Everything about a weight except its values: the descriptor of a packed buffer.
struct WeightSpec {
  Scheme scheme;
  /// The type of the codes, which for an unquantized weight the scheme does not fix.
  DType element = DType::bf16;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// Of a canonical weight: whether its product adds an offset for each channel, times each token's
  /// sum. The offsets are not in the packed buffer.
  bool has_channel_offsets = false;
  /// Of a canonical weight that meets group scales of tokens: whether, in each
  /// `kWideScaleChannels`, the even channels share all their scales and so do the odd ones. That is
  /// so with blocks of as many rows, also after gate and up have been interleaved.
  bool has_wide_scales = false;

  /// Whether scales vary along K, so that they cannot wait for the epilogue.
  [[nodiscard]] bool has_group_scales() const {
    return scheme.weights && scheme.weights->block.columns != Block::kWhole;
  }

  /// The columns that share a scale; the last group may be shorter.
  [[nodiscard]] std::int64_t group_size() const {
    return has_group_scales() ? scheme.weights->block.columns : k;
  }

  /// The type of the activations' codes, if those enter the product as they are: i8 or e4m3 under
  /// fp32 scales, against a weight that 8-bit arithmetic can take. All others are expanded to bf16.
  [[nodiscard]] std::optional<DType> code_operand() const;

  /// The columns that share a token's scale in the product; 0 for all.
  [[nodiscard]] std::int64_t token_group_columns() const {
    return code_operand() ? scheme.activations->block.columns : 0;
  }

  bool operator==(const WeightSpec&) const = default;
};

[[nodiscard]] WeightSpec spec_of(const QuantizedWeight& weight);

/// Throws unless every back end runs the scheme's canonical form; ops/matmul.h lists those.
void validate(const Scheme& scheme);

/// The same, and that the type and the extents suit the scheme.
void validate(const WeightSpec& spec);

/// The scheme under which experts run: a scale computed for a whole tensor of activations is
/// computed for each token, so that no token changes another.
[[nodiscard]] Scheme expert_scheme(Scheme scheme);

/// `[blocks along N, blocks along K]`.
[[nodiscard]] Shape scale_shape(const WeightSpec& spec);

/// How many blocks cover an `[n, k]` matrix, along each axis.
[[nodiscard]] Shape blocks_of(const Block& block, std::int64_t n, std::int64_t k);

/// Zero-filled codes, scales, zeros and outer scales on the host, as far as the scheme has them.
[[nodiscard]] WeightTensors allocate_tensors(const WeightSpec& spec);

}  // namespace narrowgauge
