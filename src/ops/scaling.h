#pragma once

#include <cstdint>

#include "narrowgauge/quantized_tensor.h"

// The arithmetic of quantizing activations, which every back end follows to the bit. It is all
// fp32, each operation rounded to nearest, with true division and subnormals kept. `cast` is the
// element's saturating conversion, and `max` its largest value (127, 7, 448, 57344 or 6). `a` is
// the largest magnitude of the values that share a scale, and NaN if any of them is.
//
// ROWS: i8 or e4m3, one scale s (f32 or f16) for a row or for the tensor.
//   computed, measured    a = max(a, 1e-6 as rounded to the input's type), and for i8 with an f16
//                         scale at least 127 x 2^-24, so that the scale is not stored as 0
//     i8                  s = a / 127,                   code = cast(x * (127 / a))
//     e4m3                s = max(a / 448, 1 / 229376),  code = cast(x * min(448 / a, 229376))
//   computed, i8 with a zero point (f32 scale), of the row's least and greatest values
//                         s = max(greatest - least, a / 16, 1e-6) / 255, which bounds z
//                         z = rne(-128 - least / s),     code = cast(rne(x / s) + z)
//                         if a is not finite, s = NaN and z = 0
//   bounded (e4m3)        s = max(min(a, given) / 448, 1 / 229376),  code = cast(x / s)
//   divisor               s = given,      code = cast(x / s), or cast(rne(x / s) + z)
//   multiplier            s = 1 / given,  code = cast(x * given), or cast(rne(x * given) + z)
// An f16 scale is min(s, 65504) rounded as it is stored; the codes use the fp32 one.
//
// BLOCKS: a scale s for each block, under an outer scale G, which is 1 if the format has none.
//   G  computed, measured   max((a of the row or tensor) / (max * 448), 2^-117); s is e4m3
//      divisor, multiplier  given, 1 / given
//   s  e8m0                 2^e by the `ScaleRule`, from the bits of a / G; its byte is e + 127
//                           or at least 0, and 255 (NaN) if a / G is not finite
//      e4m3                 cast(max(a / (max * G), 2^-9))
//      f32, f16, bf16       max(a, 1e-10) / (max * G), rounded up to a power of two on request,
//                           then rounded to the type; f16 is first held to [2^-24, 65504]
//   code = cast(x / (s * G)) with s as stored, or 0 where s * G is 0
//
// `max` and `min` pass NaN on. Blocks are scaled as weights are: see formats/block_scales.h.
namespace narrowgauge {

/// Where a quantizer's outermost scale comes from: s of rows, or G of blocks.
enum class Scaling : std::uint8_t {
  computed,    ///< from each row; also when blocks have no outer scale
  bounded,     ///< from each row, under the given bound
  measured,    ///< for the tensor, whose `a` is given: see `Prologue::Problem::measures`
  divisor,     ///< for the tensor, and given
  multiplier,  ///< for the tensor, and its reciprocal is given
};

/// The number that a `Scaling` other than `computed` is given.
struct Given {
  /// On the device. If null, `value` counts.
  const float* pointer = nullptr;
  float value = 1;
  /// With `divisor` and `multiplier`, if the format has zero points.
  std::int32_t zero_point = 0;
};

}  // namespace narrowgauge
