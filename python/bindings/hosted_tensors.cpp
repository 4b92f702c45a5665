#include "hosted_tensors.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "addresses.h"
#include "core/check.h"
#include "dlpack.h"

namespace narrowgauge::python {
namespace {

/// The start of DLPack's `DLPackExchangeAPI`.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* earlier_api;
  const void* allocate;
  const void* take_from_object;
  const void* give_to_object;
  int (*view)(void* tensor, nb::dlpack::dltensor* view);
};

const ExchangeApi& exchange_api_in(const nb::capsule& capsule) {
  const auto& api = *static_cast<const ExchangeApi*>(capsule.data("dlpack_exchange_api"));
  require(api.major_version == 1 && api.view != nullptr,
          "needs the tensor views of DLPack 1, but the framework has none in version ",
          api.major_version);
  return api;
}

void set_item(const nb::tuple& tuple, std::size_t index, std::int64_t number) {
  PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(index), nb::int_(number).release().ptr());
}

}  // namespace

HostedShape HostedShape::dense(std::span<const std::int64_t> like, std::int64_t columns) {
  const std::size_t axes = like.size();
  const auto new_tuple = [&] {
    return nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(axes)));
  };
  HostedShape shape = {.extents = new_tuple(), .strides = new_tuple()};
  std::int64_t stride = 1;
  for (std::size_t axis = axes; axis-- > 0;) {
    const std::int64_t extent = axis == axes - 1 ? columns : like[axis];
    set_item(shape.extents, axis, extent);
    set_item(shape.strides, axis, stride);
    stride *= std::max<std::int64_t>(extent, 1);
  }
  return shape;
}

HostedTensors::HostedTensors(const nb::capsule& exchange_api, nb::callable empty)
    : view_(exchange_api_in(exchange_api).view), empty_(std::move(empty)) {}

std::optional<HostedRows> HostedTensors::rows_of(nb::handle tensor) const {
  nb::dlpack::dltensor view;
  if (view_(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = type_of(view.dtype);
  const std::optional<Device> device = device_of(view.device);
  if (!dtype || !is_float(*dtype) || !device || view.ndim == 0) {
    return std::nullopt;
  }

  const std::span<const std::int64_t> shape(view.shape, view.ndim);
  const std::int64_t count =
      std::reduce(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies());
  HostedRows rows = {
      .shape = shape, .dtype = *dtype, .device = *device, .count = count, .matrix = {}};
  if (count == 0) {
    return rows;
  }
  const std::optional<std::int64_t> row_bytes =
      row_bytes_of(*dtype, shape, {view.strides, shape.size()});
  const auto address = reinterpret_cast<Address>(view.data) + view.byte_offset;
  if (!row_bytes || view.data == nullptr || address % bytes_of(*dtype, 1) != 0) {
    return std::nullopt;
  }
  rows.matrix = {.data = pointer_at<std::byte>(address), .row_bytes = *row_bytes};
  return rows;
}

std::byte* HostedTensors::start_of(nb::handle tensor) const {
  nb::dlpack::dltensor view;
  if (view_(tensor.ptr(), &view) != 0) {
    throw nb::python_error();
  }
  return static_cast<std::byte*>(view.data) + view.byte_offset;
}

}  // namespace narrowgauge::python
