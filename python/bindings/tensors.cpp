#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <memory>

#include "bindings.h"
#include "core/check.h"

namespace narrowgauge::python {
namespace {

using Array = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

struct DlpackType {
  DType type;
  Code code;

  [[nodiscard]] nb::dlpack::dtype dtype() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bit_width(type)), 1};
  }
};

constexpr std::array<DlpackType, 3> kTypes = {{
    {DType::f32, Code::Float},
    {DType::f16, Code::Float},
    {DType::bf16, Code::Bfloat},
}};

DType type_of(const Array& array) {
  for (const DlpackType& known : kTypes) {
    if (known.dtype() == array.dtype()) {
      return known.type;
    }
  }
  const bool is_float = array.dtype().code == static_cast<std::uint8_t>(Code::Float);
  throw InvalidArgument(concat("an array must hold float32, float16 or bfloat16, but holds ",
                               is_float ? "float" : "another type of width ",
                               int{array.dtype().bits}));
}

nb::dlpack::dtype dlpack_type(DType type) {
  for (const DlpackType& known : kTypes) {
    if (known.type == type) {
      return known.dtype();
    }
  }
  throw InvalidArgument(concat("a tensor of ", type, " cannot become an array"));
}

Device device_of(const Array& array) {
  if (array.device_type() == nb::device::cuda::value) {
    return Device::cuda(array.device_id());
  }
  require(array.device_type() == nb::device::cpu::value ||
              array.device_type() == nb::device::cuda_host::value,
          "an array must be on the CPU or a CUDA device, but has DLPack device type ",
          array.device_type());
  return Device::cpu();
}

Tensor view(const Array& array, bool holds_bfloat16) {
  return Tensor::view(array.data(), holds_bfloat16 ? DType::bf16 : type_of(array),
                      Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                      {.device = device_of(array),
                       .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                       .owner = std::make_shared<Array>(array)});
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
  nb::class_<Tensor>(module, "Tensor")
      .def_static("view", view, nb::arg("array"), nb::arg("holds_bfloat16") = false)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("dtype", [](const Tensor& tensor) { return name_of(tensor.dtype()); })
      .def_prop_ro("device", &Tensor::device)
      .def("export", export_array);
}

}  // namespace narrowgauge::python
