#include "support/data.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge::test {

Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<float>& values) {
  const Tensor floats = Tensor::view(values.data(), DType::f32, shape);
  require(floats.elements() == std::ssize(values), "tensor_of: ", values.size(), " values for ",
          shape);
  return convert(floats, dtype);
}

std::vector<float> values_of(const Tensor& tensor) {
  const Tensor floats = convert(tensor, DType::f32);
  const auto* first = static_cast<const float*>(floats.data());
  return {first, first + floats.elements()};
}

std::int32_t Random::below(std::int64_t limit) {
  return static_cast<std::int32_t>(engine_() % limit);
}

std::vector<std::int32_t> Random::indices(std::int64_t count, std::int64_t limit) {
  std::vector<std::int32_t> result(count);
  std::ranges::generate(result, [&] { return below(limit); });
  return result;
}

std::vector<std::int32_t> Random::permutation(std::int64_t count) {
  std::vector<std::int32_t> result(count);
  std::iota(result.begin(), result.end(), 0);
  for (std::int64_t i = 1; i < count; ++i) {
    std::swap(result[i], result[below(i + 1)]);
  }
  return result;
}

float Random::uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(engine_() >> 40) * 0x1p-24F;
}

float Random::bell() {
  // The sum of four uniform numbers.
  std::uint64_t bits = engine_();
  float sum = 0;
  for (int term = 0; term < 4; ++term, bits >>= 16) {
    sum += static_cast<float>(bits & 0xFFFF);
  }
  return (sum * 0x1p-16F - 2) * std::numbers::sqrt3_v<float>;
}

std::vector<float> Random::bells(std::int64_t count, float deviation) {
  std::vector<float> result(count);
  std::ranges::generate(result, [&] { return deviation * bell(); });
  return result;
}

Tensor Random::tensor(DType dtype, const Shape& shape, float deviation) {
  return tensor_of(dtype, shape, bells(dense_bytes(DType::u8, shape), deviation));
}

std::vector<float> Random::activations(std::int64_t rows, std::int64_t columns, float mean) {
  std::vector<float> result(rows * columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    const float deviation = std::exp2(uniform(-2, 2));
    std::generate_n(result.begin() + row * columns, columns,
                    [&] { return deviation * (mean + bell()); });
  }
  return result;
}

Tensor Random::codes(DType element, const Shape& shape) {
  Tensor result = Tensor::allocate(element, shape);
  std::uint64_t bits = 0;
  std::size_t used = 0;
  for (std::byte& code : bytes_in(result)) {
    bits = used++ % 8 == 0 ? engine_() : bits >> 8;
    const bool nan = element == DType::e4m3 && (bits & 0x7F) == 0x7F;
    code = static_cast<std::byte>(nan ? bits - 1 : bits);
  }
  return result;
}

QuantizedWeight Random::weight(const WeightSpec& spec, float magnitude) {
  const float deviation = magnitude / std::sqrt(static_cast<float>(spec.k));
  if (!spec.scheme.weights) {
    return {spec.scheme, {.codes = tensor(spec.element, {spec.n, spec.k}, deviation)}};
  }
  const Quantization& format = *spec.scheme.weights;
  const float typical_code = bit_width(spec.element) == 4 ? 5 : 80;
  const float typical_product = deviation / typical_code;
  const float typical_scale = format.outer_block ? 8 : typical_product;

  const Shape shape = scale_shape(spec);
  std::vector<float> scales(shape[0] * shape[1]);
  std::vector<float> zeros(scales.size());
  for (std::size_t i = 0; i < scales.size(); ++i) {
    const std::size_t row = i / shape[1];
    const bool repeats = spec.has_wide_scales && row % kWideScaleChannels >= 2;
    scales[i] = repeats ? scales[i - 2 * shape[1]] : near(typical_scale);
    if (format.zero_points == ZeroPoints::offset) {
      zeros[i] = bell() * typical_code * typical_scale / 2;
    } else if (format.zero_points == ZeroPoints::integer) {
      const std::int32_t codes = 1 << bit_width(spec.element);
      const std::int32_t zero = below(codes) - codes / 2;
      zeros[i] = static_cast<float>(zero);
      if (format.scale_type == DType::u8) {
        // Any scale for which (code - zero) x scale fits int8.
        scales[i] = static_cast<float>(1 + below(127 / std::max(7 - zero, zero + 8)));
      }
    }
  }

  WeightTensors tensors = {.codes = codes(spec.element, {spec.n, spec.k}),
                           .scales = tensor_of(format.scale_type, shape, scales)};
  if (format.zero_points != ZeroPoints::none) {
    const bool offsets = format.zero_points == ZeroPoints::offset;
    tensors.zeros = tensor_of(offsets ? format.scale_type : DType::i8, shape, zeros);
  }
  if (format.outer_block) {
    const Shape outer_shape = blocks_of(*format.outer_block, spec.n, spec.k);
    std::vector<float> outer(outer_shape[0]);
    std::ranges::generate(outer, [&] { return near(typical_product / typical_scale); });
    tensors.outer_scales = tensor_of(DType::f32, outer_shape, outer);
  }
  return {spec.scheme, tensors};
}

float Random::near(float magnitude) {
  const float sign = below(2) == 0 ? 1 : -1;
  return sign * uniform(0.5F, 2) * magnitude;
}

}  // namespace narrowgauge::test
