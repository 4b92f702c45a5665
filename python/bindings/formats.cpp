#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "layers/context_impl.h"
#include "narrowgauge/quantized_weight.h"

namespace narrowgauge::python {
namespace {

void bind_enumerations(nb::module_& module) {
  nb::enum_<ZeroPoints>(module, "ZeroPoints")
      .value("none", ZeroPoints::none)
      .value("integer", ZeroPoints::integer)
      .value("offset", ZeroPoints::offset);
  nb::enum_<ScaleRule>(module, "ScaleRule")
      .value("ratio_ceil", ScaleRule::ratio_ceil)
      .value("floor", ScaleRule::floor)
      .value("rounded", ScaleRule::rounded)
      .value("ceil", ScaleRule::ceil);
  nb::enum_<ScaleLayout>(module, "ScaleLayout")
      .value("row_major", ScaleLayout::row_major)
      .value("swizzled_128x4", ScaleLayout::swizzled_128x4)
      .value("swizzled_8x4", ScaleLayout::swizzled_8x4);
  nb::enum_<Math>(module, "Math").value("exact", Math::exact).value("fast", Math::fast);
}

void bind_scheme(nb::module_& module) {
  nb::class_<Block>(module, "Block")
      .def(nb::init<std::int64_t, std::int64_t>())
      .def_ro("rows", &Block::rows)
      .def_ro("columns", &Block::columns);
  nb::class_<Clamp>(module, "Clamp").def(nb::init<float, float>());

  nb::class_<Quantization>(module, "Quantization")
      .def(nb::init<>())
      .def_rw("element", &Quantization::element)
      .def_rw("block", &Quantization::block)
      .def_rw("scale_type", &Quantization::scale_type)
      .def_rw("zero_points", &Quantization::zero_points)
      .def_rw("outer_block", &Quantization::outer_block)
      .def_rw("scale_rule", &Quantization::scale_rule);

  nb::class_<Scheme>(module, "Scheme")
      .def(nb::init<>())
      .def_static("named", &Scheme::named)
      .def_static("names", &Scheme::names)
      .def_rw("weights", &Scheme::weights)
      .def_rw("activations", &Scheme::activations)
      .def_prop_ro("name", &Scheme::name)
      .def("with_group_size", &Scheme::with_group_size);
}

/// `quantize` returns a view of a weight that the scheme leaves as it is.
QuantizedWeight quantize_copy(const Tensor& weight, const Scheme& scheme) {
  QuantizedWeight result = quantize(weight, scheme);
  if (scheme.weights) {
    return result;
  }
  return {scheme, {.codes = upload(result.codes(), Device::cpu())}};
}

void bind_weight(nb::module_& module) {
  nb::class_<WeightTensors>(module, "WeightTensors")
      .def(nb::init<Tensor>())
      .def_ro("codes", &WeightTensors::codes)
      .def_rw("scales", &WeightTensors::scales)
      .def_rw("zeros", &WeightTensors::zeros)
      .def_rw("outer_scales", &WeightTensors::outer_scales)
      .def_rw("groups", &WeightTensors::groups)
      .def_rw("input_multipliers", &WeightTensors::input_multipliers)
      .def_rw("input_scale", &WeightTensors::input_scale)
      .def_rw("input_zero_point", &WeightTensors::input_zero_point);

  nb::class_<QuantizedWeight>(module, "QuantizedWeight")
      .def(nb::init<const Scheme&, WeightTensors>(), WithoutGil())
      .def_prop_ro("scheme", &QuantizedWeight::scheme)
      .def_prop_ro("tensors", &QuantizedWeight::tensors)
      .def_prop_ro("out_features", &QuantizedWeight::out_features)
      .def_prop_ro("in_features", &QuantizedWeight::in_features);

  module.def("quantize", quantize_copy, WithoutGil());
  module.def("dequantize", nb::overload_cast<const QuantizedWeight&>(&dequantize), WithoutGil());
}

}  // namespace

void bind_formats(nb::module_& module) {
  bind_enumerations(module);
  bind_scheme(module);
  bind_weight(module);
}

}  // namespace narrowgauge::python
