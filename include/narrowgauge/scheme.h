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

enum class ZeroPoints : std::uint8_t {
  none,
  integer,  ///< value = (code - zero) x scale, with a signed integer zero for each block
  offset,   ///< value = code x scale + zero, with a zero of the scale's type for each block
};

/// How a block's largest magnitude, amax, becomes an `e8m0` scale 2^e. `max` is the element type's
/// largest value and `emax` its exponent. Decoding does not depend on it.
enum class ScaleRule : std::uint8_t {
  ratio_ceil,  ///< ceil(log2(amax / max)), which never saturates
  floor,       ///< floor(log2(amax)) - emax, as in OCP MX 1.0
  rounded,     ///< floor, plus 1 if amax's significand is 1.75 or more
  ceil,        ///< ceil(log2(amax)) - emax
};

/// How one operand is quantized: value = code x the scale of its block [x its outer scale].
struct Quantization {
  DType element = DType::i8;
  Block block = {};
  DType scale_type = DType::f32;
  ZeroPoints zero_points = ZeroPoints::none;
  /// A second, fp32 scale for each row or for the whole matrix: NVFP4's global scale, AWQ's alpha,
  /// QServe's first level.
  std::optional<Block> outer_block = {};
  ScaleRule scale_rule = ScaleRule::ratio_ceil;

  bool operator==(const Quantization&) const = default;
};

/// Where the scale of a row and a block lies in memory.
enum class ScaleLayout : std::uint8_t {
  row_major,
  swizzled_128x4,  ///< in tiles of 128 rows and 4 blocks, as CUTLASS and cuBLAS read them
  swizzled_8x4,    ///< in tiles of 8 rows and 4 blocks
};

/// Limits that values are held to before they are measured and quantized.
struct Clamp {
  float low = 0;
  float high = 0;

  bool operator==(const Clamp&) const = default;
};

/// `fast` permits the shortcuts that docs/formats.md lists, each with its measured error.
enum class Math : std::uint8_t { exact, fast };

/// The number format of a matrix product. An absent side is left in floating point.
struct Scheme {
  std::optional<Quantization> weights = {};
  /// Scales are computed from each call's input, unless the weight brings a calibrated one.
  std::optional<Quantization> activations = {};

  /// One of `names()`.
  [[nodiscard]] static Scheme named(std::string_view name);
  [[nodiscard]] static std::vector<std::string_view> names();

  /// The same, with one weight scale per `columns` inputs: a multiple of 32, or `Block::kWhole`.
  /// Under e4m3 scales it may also be 16.
  [[nodiscard]] Scheme with_group_size(std::int64_t columns) const;

  /// A description for people, which `named` need not accept: "w4a16 (group 32)".
  [[nodiscard]] std::string name() const;

  bool operator==(const Scheme&) const = default;
};

}  // namespace narrowgauge
