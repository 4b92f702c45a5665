#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"
#include "checkpoint/relayed_checkpoint.h"

namespace narrowgauge::python {

void bind_relay(nb::module_& module) {
  nb::class_<TensorOutline>(module, "TensorOutline")
      .def_ro("suffix", &TensorOutline::suffix)
      .def_ro("type", &TensorOutline::type)
      .def_ro("shape", &TensorOutline::shape)
      .def_ro("channel_axis", &TensorOutline::channel_axis);

  nb::class_<ModuleOutline>(module, "ModuleOutline")
      .def_ro("name", &ModuleOutline::name)
      .def_ro("out_features", &ModuleOutline::out_features)
      .def_ro("in_features", &ModuleOutline::in_features)
      .def_ro("tensors", &ModuleOutline::tensors)
      .def_ro("warnings", &ModuleOutline::warnings);

  nb::class_<WeightShare>(module, "WeightShare")
      .def("__init__",
           [](WeightShare* share, Indices rows, std::int64_t first, std::int64_t count) {
             new (share) WeightShare{.rows = std::move(rows), .inputs = {first, count}};
           });

  nb::class_<RelayedCheckpoint>(module, "RelayedCheckpoint")
      .def(nb::init<std::filesystem::path>(), WithoutGil())
      .def("summary", &RelayedCheckpoint::summary)
      .def("quantized_modules", &RelayedCheckpoint::quantized_modules)
      .def("float_modules", &RelayedCheckpoint::float_modules)
      .def("outline", &RelayedCheckpoint::outline, WithoutGil())
      .def("read", &RelayedCheckpoint::read, WithoutGil());

  module.def(
      "join_neighbours",
      [](const std::vector<QuantizedWeight>& parts) { return join_neighbours(parts); },
      WithoutGil());
}

}  // namespace narrowgauge::python
