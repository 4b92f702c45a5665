#include "narrowgauge/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/host_memory.h"
#include "core/matrix.h"

namespace narrowgauge {
namespace {

/// Beyond any memory, and small enough that offsets counted in bits fit in 64.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 52;

void check_shape(const Shape& shape) {
  std::int64_t elements = 1;
  for (const std::int64_t extent : shape) {
    require(extent >= 0, "Tensor: extents must not be negative, got ", shape);
    require(extent <= kMaxElements / elements, "Tensor: the shape ", shape, " is too large");
    elements *= std::max<std::int64_t>(extent, 1);
  }
}

void check_strides(const Shape& shape, const std::vector<std::int64_t>& strides) {
  require(strides.size() == shape.size(), "Tensor: the shape ", shape,
          " needs one stride per axis, got ", strides);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) {
      const std::int64_t limit = kMaxElements / (shape[axis] - 1);
      require(-limit <= strides[axis] && strides[axis] <= limit, "Tensor: the strides ", strides,
              " are too large for the shape ", shape);
    }
  }
}

std::vector<std::int64_t> dense_strides(DType dtype, const Shape& shape) {
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride = bytes_of(dtype, stride * shape[axis]) * 8 / bit_width(dtype);
  }
  return strides;
}

}  // namespace

Tensor Tensor::allocate(DType dtype, Shape shape) {
  const std::shared_ptr<void> memory = allocate_host(dense_bytes(dtype, shape));
  return view(memory.get(), dtype, std::move(shape), {.owner = memory});
}

Tensor Tensor::view(const void* data, DType dtype, Shape shape, ViewOptions options) {
  check_shape(shape);
  if (options.strides.empty()) {
    options.strides = dense_strides(dtype, shape);
  }
  check_strides(shape, options.strides);

  Tensor tensor;
  tensor.data_ = const_cast<void*>(data);
  tensor.dtype_ = dtype;
  tensor.device_ = options.device;
  tensor.shape_ = std::move(shape);
  tensor.strides_ = std::move(options.strides);
  tensor.owner_ = std::move(options.owner);
  require(data != nullptr || tensor.elements() == 0, "Tensor: the data of a view of shape ",
          tensor.shape_, " is null");
  return tensor;
}

std::int64_t Tensor::elements() const {
  return std::accumulate(shape_.begin(), shape_.end(), std::int64_t{1}, std::multiplies<>());
}

Tensor Tensor::slice(int axis, std::int64_t begin, std::int64_t end) const {
  require(axis >= 0 && axis < std::ssize(shape_), "slice: the shape ", shape_, " has no axis ",
          axis);
  require(0 <= begin && begin <= end && end <= shape_[axis], "slice: [", begin, ", ", end,
          ") is not within axis ", axis, " of ", shape_);

  Tensor part = *this;
  part.shape_[axis] = end - begin;
  if (part.elements() > 0) {
    const std::int64_t bits = begin * strides_[axis] * bit_width(dtype_);
    require(bits % 8 == 0, "slice: a slice of ", dtype_, " must start on a whole byte, got index ",
            begin, " of axis ", axis);
    part.data_ = static_cast<std::byte*>(data_) + bits / 8;
  }
  return part;
}

Tensor Tensor::transposed() const {
  require(shape_.size() >= 2, "transposed: needs two axes or more, got the shape ", shape_);
  Tensor result = *this;
  const std::size_t last = shape_.size() - 1;
  std::swap(result.shape_[last - 1], result.shape_[last]);
  std::swap(result.strides_[last - 1], result.strides_[last]);
  return result;
}

std::int64_t dense_bytes(DType dtype, const Shape& shape) {
  check_shape(shape);
  return bytes_of(dtype, shape.empty() ? 1 : shape[0] * dense_strides(dtype, shape)[0]);
}

}  // namespace narrowgauge
