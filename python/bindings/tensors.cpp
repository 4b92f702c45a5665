#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings.h"
#include "core/check.h"
#include "core/matrix.h"
#include "dlpack.h"
#include "formats/numbers.h"

namespace narrowgauge::python {
namespace {

using Array = nb::ndarray<nb::ro>;

DType checked_type(const Array& array) {
  if (const std::optional<DType> type = type_of(array.dtype())) {
    return *type;
  }
  const bool is_float =
      array.dtype().code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float);
  throw InvalidArgument(concat("an array must hold float32, float16, bfloat16 or codes, but holds ",
                               is_float ? "float" : "another type of width ",
                               int{array.dtype().bits}));
}

Device checked_device(const Array& array) {
  const std::optional<Device> device = device_of({array.device_type(), array.device_id()});
  require(device.has_value(),
          "an array must be on the CPU or a CUDA device, but has DLPack device type ",
          array.device_type());
  return device.value();
}

/// An array may stand in for a type that its library cannot export: of the same width, or as bytes
/// of two 4-bit codes, of which there are `columns` along the last axis.
Tensor view(const Array& array, std::optional<DType> holds, std::optional<std::int64_t> columns) {
  Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  std::vector<std::int64_t> strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  if (holds && bit_width(*holds) == 4) {
    require(!shape.empty(), "4-bit codes need an axis to be packed along");
    const std::int64_t bytes = shape.back();
    shape.back() = columns.value_or(2 * bytes);
    require(ceil_div(shape.back(), 2) == bytes, shape.back(),
            " codes of 4 bits do not fill rows of ", bytes, " bytes");
    strides.clear();
  }
  return Tensor::view(array.data(), holds ? *holds : checked_type(array), shape,
                      {.device = checked_device(array),
                       .strides = strides,
                       .owner = std::make_shared<Array>(array)});
}

/// The same dense memory as `[..., bytes]`.
Tensor as_bytes(const Tensor& tensor) {
  const Tensor dense = is_dense(tensor) ? tensor : convert(tensor, tensor.dtype());
  Shape shape = dense.shape().empty() ? Shape{1} : dense.shape();
  shape.back() = bytes_of(dense.dtype(), shape.back());
  return Tensor::view(dense.data(), DType::u8, shape, {.owner = std::make_shared<Tensor>(dense)});
}

nb::ndarray<nb::array_api> export_array(const Tensor& tensor) {
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {tensor.data(),
          shape.size(),
          shape.data(),
          nb::cast(tensor, nb::rv_policy::copy),
          tensor.strides().data(),
          dlpack_type(tensor.dtype()),
          tensor.device().is_host() ? nb::device::cpu::value : nb::device::cuda::value,
          tensor.device().index};
}

}  // namespace

void bind_tensors(nb::module_& module) {
  module.def("bit_width", [](std::string_view name) { return bit_width(dtype_named(name)); });
  nb::class_<Tensor>(module, "Tensor")
      .def_static("view", view, nb::arg("array"), nb::arg("holds") = nb::none(),
                  nb::arg("columns") = nb::none())
      .def("as_bytes", as_bytes)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device", &Tensor::device)
      .def("export", export_array);
}

}  // namespace narrowgauge::python
