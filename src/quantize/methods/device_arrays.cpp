#include "quantize/methods/device_arrays.h"

#include "layers/context_impl.h"

namespace narrowgauge {
namespace {

Tensor device_copy(Context& context, const Tensor& host) {
  Tensor copy = context.allocate(host.dtype(), host.shape());
  context.copy(host, copy);
  return copy;
}

}  // namespace

Tensor to_device(Context& context, const Tensor& host) {
  return context.device().is_host() ? host : device_copy(context, host);
}

Tensor to_host(Context& context, const Tensor& tensor) {
  if (tensor.device().is_host()) {
    return tensor;
  }
  Tensor host = Tensor::allocate(tensor.dtype(), tensor.shape());
  context.copy(tensor, host);
  return host;
}

Tensor to_device(Context& context, const std::vector<float>& values) {
  return device_copy(context, Tensor::view(values.data(), DType::f32, {std::ssize(values)}));
}

Tensor to_device(Context& context, const std::vector<std::int32_t>& values) {
  return device_copy(context, Tensor::view(values.data(), DType::i32, {std::ssize(values)}));
}

Tensor device_zeros(Context& context, const Shape& shape) {
  Tensor zeros = context.allocate(DType::f32, shape);
  context.impl().runtime().fill(bytes_in(zeros), std::byte{0}, context.impl().stream());
  return zeros;
}

}  // namespace narrowgauge
