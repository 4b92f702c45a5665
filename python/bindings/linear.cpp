#include "narrowgauge/linear.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "layers/context_impl.h"

namespace narrowgauge::python {
namespace {

/// `quantize` returns a view of a weight that the scheme leaves as it is.
QuantizedWeight quantize_copy(const Tensor& weight, const Scheme& scheme) {
  QuantizedWeight result = quantize(weight, scheme);
  if (scheme.weights) {
    return result;
  }
  return {scheme, {.codes = upload(result.codes(), Device::cpu())}};
}

void bind_formats(nb::module_& module) {
  nb::class_<Scheme>(module, "Scheme")
      .def_static("named", &Scheme::named)
      .def_static("names", &Scheme::names)
      .def_prop_ro("name", &Scheme::name)
      .def("with_group_size", &Scheme::with_group_size)
      .def("weight_only", [](Scheme scheme) {
        scheme.activations.reset();
        return scheme;
      });

  nb::class_<QuantizedWeight>(module, "QuantizedWeight")
      .def_prop_ro("scheme", &QuantizedWeight::scheme)
      .def_prop_ro("out_features", &QuantizedWeight::out_features)
      .def_prop_ro("in_features", &QuantizedWeight::in_features);

  module.def("quantize", quantize_copy, WithoutGil());
  module.def("dequantize", &dequantize, WithoutGil());
}

void bind_kernel_choice(nb::module_& module) {
  nb::class_<KernelChoice::Refusal>(module, "Refusal")
      .def_ro("kernel", &KernelChoice::Refusal::kernel)
      .def_ro("reason", &KernelChoice::Refusal::reason);

  nb::class_<KernelChoice>(module, "KernelChoice")
      .def_ro("kernel", &KernelChoice::kernel)
      .def_ro("stages_input", &KernelChoice::stages_input)
      .def_ro("refusals", &KernelChoice::refusals);
}

void make_linear(Linear* layer, const QuantizedWeight& weight, Device device,
                 const std::optional<Tensor>& bias) {
  new (layer) Linear(weight, device, {.bias = bias});
}

void prepare(const Linear& layer, Context& context, std::int64_t rows, std::string_view dtype) {
  layer.prepare(context, rows, dtype_named(dtype));
}

KernelChoice explain_call(const Linear& layer, Context& context, std::int64_t rows,
                          std::string_view dtype) {
  return layer.explain(context, rows, dtype_named(dtype));
}

}  // namespace

void bind_linear(nb::module_& module) {
  bind_formats(module);
  bind_kernel_choice(module);

  nb::class_<Linear>(module, "Linear")
      .def("__init__", make_linear, nb::arg("weight"), nb::arg("device"), nb::arg("bias").none(),
           WithoutGil())
      .def_prop_ro("out_features", &Linear::out_features)
      .def_prop_ro("in_features", &Linear::in_features)
      .def("forward", &Linear::forward, WithoutGil())
      .def("prepare", prepare, WithoutGil())
      .def("explain", explain_call);
}

}  // namespace narrowgauge::python
