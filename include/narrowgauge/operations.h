#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "narrowgauge/quantized_tensor.h"

// Operations on activations, in fp32, fp16 or bf16. All tensors are on the context's device, and
// outputs are the caller's and apart from the inputs. A call is one pass in stream order; a scale
// for the whole tensor, or a norm into a general block format, takes a second. The first call with
// a set of types and options may compile, and the first of a size may take scratch.
namespace narrowgauge {

enum class Activation : std::uint8_t { identity, relu, silu, gelu, gelu_tanh };

enum class NormKind : std::uint8_t {
  rms,    ///< x / sqrt(mean(x²) + epsilon) * weight + bias
  layer,  ///< the same, of x - mean(x)
};

/// A calibrated scale, in place of the outermost one that would be computed. That scale must be
/// one for the tensor, or one for each index of the axis.
struct StaticScale {
  /// A positive number, or fp32 on the device, shaped like the scales that it stands for.
  std::variant<float, Tensor> value = 1.0F;
  /// Whether values are multiplied by it rather than divided. The output holds its inverse then.
  bool reciprocal = false;
  /// If the format has zero points.
  std::int32_t zero_point = 0;
};

struct QuantizeOptions {
  std::optional<StaticScale> scale = {};
  /// Applied first, in the values' type.
  std::optional<Clamp> clamp = {};
  /// For e4m3 per token: the most that counts as a token's largest magnitude, which may be
  /// infinite. It selects vLLM's arithmetic; without it, TensorRT-LLM's is used.
  std::optional<float> upper_bound = {};
  /// Rounds the fp32 scales of blocks up to powers of two, as DeepSeek's `ue8m0` does.
  bool power_of_two_scales = false;
};

struct NormOptions {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-5F;
  /// How many trailing axes are normalised together. `y` may have them merged into one, and a
  /// scale per token then covers them all.
  int axes = 1;
  /// Shaped like those axes, both fp32 or both of x's type. Absent, they are 1 and 0.
  std::optional<Tensor> weight = {};
  std::optional<Tensor> bias = {};
  /// A layer norm's variance is mean((x - mean(x))²). With this it is TensorRT-LLM's
  /// mean(x²) - mean(x)², which loses its digits when the mean is far from zero.
  bool one_pass = false;
  /// Like x, and added to it first.
  std::optional<Tensor> residual = {};
  /// Receives x + residual. It may be either of them.
  std::optional<Tensor> residual_sum = {};
};

void quantize(Context& context, const Tensor& x, const QuantizedTensor& y,
              const QuantizeOptions& options = {});

void dequantize(Context& context, const QuantizedTensor& x, const Tensor& y);

/// `y` has the shape of `x`, and its type unless it is quantized. Statistics are fp32, and the
/// result is rounded to x's type before it is quantized.
void norm(Context& context, const Tensor& x, const Tensor& y, const NormOptions& options = {});
void norm(Context& context, const Tensor& x, const QuantizedTensor& y,
          const NormOptions& options = {}, const QuantizeOptions& quantize_options = {});

/// y = activation(gate) * up, where `x` is `[..., 2K]` with rows `[gate | up]` and `y` `[..., K]`.
void gated_activation(Context& context, const Tensor& x, const Tensor& y, Activation activation);
void gated_activation(Context& context, const Tensor& x, const QuantizedTensor& y,
                      Activation activation, const QuantizeOptions& quantize_options = {});

}  // namespace narrowgauge
