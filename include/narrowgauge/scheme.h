#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "narrowgauge/dtype.h"

namespace narrowgauge {

/// The rows and columns of a matrix that share one scale. Blocks at an edge may be short.
struct Block {
  /// An extent that covers its whole axis.
  static constexpr std::int64_t kWhole = 0;

  std::int64_t rows = 1;
  std::int64_t columns = kWhole;

  bool operator==(const Block&) const = default;
};

/// How one operand is quantized: value = code x the scale of its block.
struct Quantization {
  DType element = DType::i8;
  Block block = {};
  DType scale_type = DType::f32;

  bool operator==(const Quantization&) const = default;
};

/// The number format of a matrix product. An absent side is left in floating point.
struct Scheme {
  std::optional<Quantization> weights = {};
  /// Scales are computed from each call's input.
  std::optional<Quantization> activations = {};

  /// One of `names()`.
  [[nodiscard]] static Scheme named(std::string_view name);
  [[nodiscard]] static std::vector<std::string_view> names();

  /// The same, with one weight scale per `columns` inputs: a multiple of 32, or `Block::kWhole`.
  [[nodiscard]] Scheme with_group_size(std::int64_t columns) const;

  /// The preset's name, followed by whatever differs from it: "w4a16 (group 32)".
  [[nodiscard]] std::string name() const;

  bool operator==(const Scheme&) const = default;
};

}  // namespace narrowgauge
