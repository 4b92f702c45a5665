#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "narrowgauge/device.h"
#include "narrowgauge/dtype.h"

namespace narrowgauge {

using Shape = std::vector<std::int64_t>;

struct ViewOptions {
  Device device = Device::cpu();
  /// In elements. Empty means row-major and dense, except that `i4` rows start on a whole byte.
  std::vector<std::int64_t> strides = {};
  /// Kept alive for as long as any copy of the tensor.
  std::shared_ptr<const void> owner = {};
};

/// A typed, strided window on memory. Like `std::span`, copies share their elements and `const`
/// does not reach them.
class Tensor {
 public:
  /// Uninitialised host memory. `Context::allocate` gives memory on any device.
  [[nodiscard]] static Tensor allocate(DType dtype, Shape shape);

  /// The caller's memory. The library writes only to tensors that are passed as outputs.
  [[nodiscard]] static Tensor view(const void* data, DType dtype, Shape shape,
                                   ViewOptions options = {});

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const std::vector<std::int64_t>& strides() const { return strides_; }
  [[nodiscard]] std::int64_t elements() const;

  /// Indices `[begin, end)` along `axis`, without a copy.
  [[nodiscard]] Tensor slice(int axis, std::int64_t begin, std::int64_t end) const;

  /// The last two axes exchanged, without a copy.
  [[nodiscard]] Tensor transposed() const;

 private:
  Tensor() = default;

  void* data_ = nullptr;
  DType dtype_ = DType::f32;
  Device device_;
  Shape shape_;
  std::vector<std::int64_t> strides_;
  std::shared_ptr<const void> owner_;
};

}  // namespace narrowgauge
