#pragma once

#include <cstdint>
#include <vector>

#include "core/matrix.h"
#include "narrowgauge/context.h"

// Moving dense tensors between the host and a context's device, in stream order.
namespace narrowgauge {

/// The tensor itself, if the device is the host.
[[nodiscard]] Tensor to_device(Context& context, const Tensor& host);
[[nodiscard]] Tensor to_host(Context& context, const Tensor& tensor);

[[nodiscard]] Tensor to_device(Context& context, const std::vector<float>& values);
[[nodiscard]] Tensor to_device(Context& context, const std::vector<std::int32_t>& values);

/// fp32.
[[nodiscard]] Tensor device_zeros(Context& context, const Shape& shape);

template <class T>
[[nodiscard]] T* elements_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

/// A dense fp32 matrix, from `[row, column]` on.
[[nodiscard]] inline Matrix corner_of(const Tensor& matrix, std::int64_t row = 0,
                                      std::int64_t column = 0) {
  const std::int64_t columns = matrix.shape().back();
  return {.data = elements_of<std::byte>(matrix) + bytes_of(DType::f32, row * columns + column),
          .row_bytes = bytes_of(DType::f32, columns)};
}

}  // namespace narrowgauge
