#include "layers/parameters.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "formats/numbers.h"
#include "layers/arguments.h"
#include "layers/context_impl.h"
#include "layers/quantized_tensor.h"

namespace narrowgauge {

Tensor host_floats(const Tensor& tensor, std::string_view what) {
  check_float(tensor.dtype(), what);
  require(tensor.device().is_host(), what, " must be on the host, got ", tensor.device());
  Tensor floats = convert(tensor, DType::f32);
  check_finite(floats, what);
  return floats;
}

Tensor host_floats(const Tensor& tensor, std::string_view what, const Shape& shape) {
  const Shape flat = {std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies())};
  require(tensor.shape() == shape || tensor.shape() == flat, what, " must have the shape ", shape,
          ", got ", tensor.shape());
  return host_floats(tensor, what);
}

std::optional<Tensor> upload_vector(const std::optional<Tensor>& vector, std::string_view what,
                                    std::int64_t length, Device device) {
  if (!vector) {
    return std::nullopt;
  }
  require(vector->device().is_host(), what, " must be on the host, got ", vector->device());
  require(is_float(vector->dtype()) && vector->shape() == Shape{length}, what,
          " must be float32, float16 or bfloat16 of shape ", Shape{length}, ", got ",
          vector->dtype(), " ", vector->shape());
  return upload(convert(*vector, DType::f32), device);
}

std::span<float> floats_in(const Tensor& tensor) {
  return {static_cast<float*>(tensor.data()), static_cast<std::size_t>(tensor.elements())};
}

Tensor filled(std::int64_t count, float value) {
  Tensor tensor = Tensor::allocate(DType::f32, {count});
  std::ranges::fill(floats_in(tensor), value);
  return tensor;
}

NormTensors host_floats(const NormTensors& tensors, std::string_view what, const Shape& shape) {
  NormTensors floats;
  if (tensors.weight) {
    floats.weight = host_floats(*tensors.weight, concat(what, "'s weight"), shape);
  }
  if (tensors.bias) {
    floats.bias = host_floats(*tensors.bias, concat(what, "'s bias"), shape);
  }
  return floats;
}

NormTensors upload(const NormTensors& tensors, std::string_view what, const Shape& shape,
                   Device device) {
  return transformed(host_floats(tensors, what, shape),
                     [device](const Tensor& floats) { return upload(floats, device); });
}

void check_epsilon(float epsilon, std::string_view what) {
  require(std::isfinite(epsilon) && epsilon >= 0, what,
          "'s epsilon must be finite and not negative, got ", epsilon);
}

}  // namespace narrowgauge
