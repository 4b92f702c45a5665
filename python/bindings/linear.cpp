#include "narrowgauge/linear.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace narrowgauge::python {
namespace {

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
                 const std::optional<Tensor>& bias, Math math,
                 const std::shared_ptr<Collectives>& input_ranks) {
  new (layer) Linear(weight, device, {.bias = bias, .math = math, .input_ranks = input_ranks});
}

template <class Input>
void forward_linear(const Linear& layer, Context& context, const Input& x, const Tensor& y,
                    const std::vector<AdapterRun>& adapters) {
  layer.forward(context, x, y, adapters);
}

}  // namespace

void bind_linear(nb::module_& module) {
  bind_kernel_choice(module);

  nb::class_<InputForm>(module, "InputForm")
      .def_ro("format", &InputForm::format)
      .def_ro("options", &InputForm::options)
      .def_ro("needs_sums", &InputForm::needs_sums);

  nb::class_<Linear>(module, "Linear")
      .def("__init__", make_linear, nb::arg("weight"), nb::arg("device"), nb::arg("bias").none(),
           nb::arg("math"), nb::arg("input_ranks").none() = nb::none(), WithoutGil())
      .def_prop_ro("out_features", &Linear::out_features)
      .def_prop_ro("in_features", &Linear::in_features)
      .def("input_form", &Linear::input_form)
      .def("forward", forward_linear<Tensor>, WithoutGil())
      .def("forward", forward_linear<QuantizedTensor>, WithoutGil())
      .def("prepare", &Linear::prepare, WithoutGil())
      .def("explain", &Linear::explain);
}

}  // namespace narrowgauge::python
