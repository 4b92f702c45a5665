#pragma once

#include <cstdint>
#include <optional>

#include "narrowgauge/scheme.h"
#include "narrowgauge/tensor.h"

// Other engines' quantizers and layouts, for moving weights to and from them. Inputs are host
// tensors with any strides, so `transposed()` reaches the other axis; results are dense.
namespace narrowgauge {

struct ChannelQuantized {
  /// `[..., N, K]`.
  Tensor codes;
  /// `[..., N]`.
  Tensor scales;
};

/// TensorRT-LLM's weight-only quantizer, for floats `[N, K]` or stacked experts `[E, N, K]`. The
/// scale is amax / 128 for i8 and amax / 8 for i4, in the weight's type.
[[nodiscard]] ChannelQuantized quantize_per_channel(const Tensor& weight, DType element);

/// The same shapes in e4m3, with the fp32 scale max(amax / 448, 1 / 229376).
[[nodiscard]] ChannelQuantized quantize_fp8_rowwise(const Tensor& weight,
                                                    std::optional<Clamp> clamp = {});

/// How unsigned codes fill an int32, from its lowest bits up.
enum class WordPacking : std::uint8_t {
  bits4,  ///< eight codes in order, as in GPTQ and compressed-tensors
  bits8,  ///< four codes in order
  awq,    ///< eight codes in the order 0, 2, 4, 6, 1, 3, 5, 7
};

/// `i32 [..., words]` to `u8 [..., codes]`, and back.
[[nodiscard]] Tensor unpack_int32(const Tensor& words, WordPacking packing);
[[nodiscard]] Tensor pack_int32(const Tensor& codes, WordPacking packing);

/// `u8` codes or zero points u of 4 or 8 `bits` as u - 2^(bits - 1), in `type`: i8, or i4.
[[nodiscard]] Tensor to_signed(const Tensor& codes, int bits, DType type = DType::i8);

/// `u8` zero points z as the offsets (2^(bits - 1) - z) x scale, in the type of the scales.
[[nodiscard]] Tensor zero_offsets(const Tensor& zeros, const Tensor& scales, int bits);

/// Which of the CUTLASS mixed-input kernels a weight is laid out for.
struct MixedInputLayout {
  /// i8 or i4.
  DType element = DType::i4;
  /// 16, or 8 with i4.
  int activation_bits = 16;
  /// The compute capability times ten, 75 or more.
  int architecture = 80;
};

/// Codes `[K, N]` or `[E, K, N]` to bytes `u8 [..., K, N x bits / 8]`, and back.
[[nodiscard]] Tensor to_mixed_input_layout(const Tensor& codes, const MixedInputLayout& layout);
[[nodiscard]] Tensor from_mixed_input_layout(const Tensor& bytes, const MixedInputLayout& layout);

/// One-byte scales `[..., rows, columns]` to `[..., size]`, each matrix padded with zero bytes to
/// whole tiles; and back to `shape`.
[[nodiscard]] Tensor swizzle_scales(const Tensor& scales, ScaleLayout layout);
[[nodiscard]] Tensor unswizzle_scales(const Tensor& swizzled, ScaleLayout layout,
                                      const Shape& shape);

/// Reorders the rows of `[..., rows, columns]` for a kernel with a transposed epilogue, and back:
/// in blocks of 32 if its tile is a multiple of 128 rows, else of 16.
[[nodiscard]] Tensor shuffle_rows(const Tensor& matrix, std::int64_t epilogue_tile = 128);
[[nodiscard]] Tensor unshuffle_rows(const Tensor& matrix, std::int64_t epilogue_tile = 128);

}  // namespace narrowgauge
