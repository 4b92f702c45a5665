#include "narrowgauge/operations.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "layers/quantized_tensor.h"

namespace narrowgauge::python {
namespace {

/// Of the scales and of the outer scales, so that Python can allocate them in the caller's library.
std::pair<Shape, std::optional<Shape>> scale_shapes(const QuantizedFormat& format,
                                                    const Shape& shape) {
  const SideShapes shapes(format, shape, "quantize");
  return {shapes.scales,
          format.quantization.outer_block ? std::optional(shapes.outer_scales) : std::nullopt};
}

void bind_quantized_tensor(nb::module_& module) {
  nb::class_<QuantizedFormat>(module, "QuantizedFormat")
      .def(nb::init<Quantization, int, ScaleLayout>())
      .def_ro("quantization", &QuantizedFormat::quantization)
      .def_ro("scale_layout", &QuantizedFormat::scale_layout);

  nb::class_<QuantizedTensor>(module, "QuantizedTensor")
      .def(nb::init<QuantizedFormat, Tensor, Tensor>())
      .def_rw("zeros", &QuantizedTensor::zeros)
      .def_rw("outer_scales", &QuantizedTensor::outer_scales)
      .def_rw("sums", &QuantizedTensor::sums);

  module.def("scale_shapes", scale_shapes);
}

void bind_operation_options(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::identity)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::enum_<NormKind>(module, "NormKind")
      .value("rms", NormKind::rms)
      .value("layer", NormKind::layer);

  nb::class_<StaticScale>(module, "StaticScale")
      .def(nb::init<std::variant<float, Tensor>, bool, std::int32_t>())
      .def_ro("value", &StaticScale::value)
      .def_ro("zero_point", &StaticScale::zero_point);

  nb::class_<QuantizeOptions>(module, "QuantizeOptions")
      .def(nb::init<>())
      .def_rw("scale", &QuantizeOptions::scale)
      .def_rw("clamp", &QuantizeOptions::clamp)
      .def_rw("upper_bound", &QuantizeOptions::upper_bound)
      .def_rw("power_of_two_scales", &QuantizeOptions::power_of_two_scales);

  nb::class_<NormOptions>(module, "NormOptions")
      .def(nb::init<>())
      .def_rw("kind", &NormOptions::kind)
      .def_rw("epsilon", &NormOptions::epsilon)
      .def_rw("axes", &NormOptions::axes)
      .def_rw("weight", &NormOptions::weight)
      .def_rw("bias", &NormOptions::bias)
      .def_rw("one_pass", &NormOptions::one_pass)
      .def_rw("residual", &NormOptions::residual)
      .def_rw("residual_sum", &NormOptions::residual_sum);
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_quantized_tensor(module);
  bind_operation_options(module);

  using Floats = const Tensor&;
  using Codes = const QuantizedTensor&;
  using Options = const QuantizeOptions&;
  module.def("quantize_tensor", nb::overload_cast<Context&, Floats, Codes, Options>(&quantize),
             WithoutGil());
  module.def("dequantize_tensor", nb::overload_cast<Context&, Codes, Floats>(&dequantize),
             WithoutGil());
  module.def("norm", nb::overload_cast<Context&, Floats, Floats, const NormOptions&>(&norm),
             WithoutGil());
  module.def("norm", nb::overload_cast<Context&, Floats, Codes, const NormOptions&, Options>(&norm),
             WithoutGil());
  module.def("gated_activation",
             nb::overload_cast<Context&, Floats, Floats, Activation>(&gated_activation),
             WithoutGil());
  module.def("gated_activation",
             nb::overload_cast<Context&, Floats, Codes, Activation, Options>(&gated_activation),
             WithoutGil());
}

}  // namespace narrowgauge::python
