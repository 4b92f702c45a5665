#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "narrowgauge/linear.h"

namespace narrowgauge::python {

void bind_adapter(nb::module_& module) {
  nb::class_<AdapterPart>(module, "AdapterPart")
      .def(nb::init<Tensor, Tensor, float, std::optional<Tensor>, std::int64_t>(), nb::arg("a"),
           nb::arg("b"), nb::arg("scale"), nb::arg("magnitudes").none(), nb::arg("first_output"));

  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<const Linear&, const std::vector<AdapterPart>&>(), WithoutGil())
      .def("prepare", &Adapter::prepare, WithoutGil());

  nb::class_<AdapterRun>(module, "AdapterRun")
      .def(nb::init<std::int64_t, std::optional<Adapter>>(), nb::arg("rows"),
           nb::arg("adapter").none());
}

}  // namespace narrowgauge::python
