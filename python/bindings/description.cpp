#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "narrowgauge/model_description.h"

namespace narrowgauge::python {

void bind_description(nb::module_& module) {
  using Projection = ProjectionDescription;
  nb::class_<Projection>(module, "ProjectionDescription")
      .def_ro("name", &Projection::name)
      .def_ro("count", &Projection::count)
      .def_ro("out_features", &Projection::out_features)
      .def_ro("in_features", &Projection::in_features)
      .def_ro("scheme", &Projection::scheme)
      .def_ro("element", &Projection::element)
      .def_ro("bytes", &Projection::bytes)
      .def("explain", [](const Projection& self, std::int64_t rows, const Hardware& hardware) {
        return self.explain(rows, hardware);
      });

  using Description = ModelDescription;
  nb::class_<Description>(module, "ModelDescription")
      .def_ro("architecture", &Description::architecture)
      .def_ro("parameters", &Description::parameters)
      .def_ro("layers", &Description::layers)
      .def_ro("hidden_size", &Description::hidden_size)
      .def_ro("query_heads", &Description::query_heads)
      .def_ro("key_value_heads", &Description::key_value_heads)
      .def_ro("head_size", &Description::head_size)
      .def_ro("experts", &Description::experts)
      .def_ro("experts_per_token", &Description::experts_per_token)
      .def_ro("vocabulary", &Description::vocabulary)
      .def_ro("max_context", &Description::max_context)
      .def_ro("device", &Description::device)
      .def_ro("dtype", &Description::dtype)
      .def_ro("checkpoint_dtype", &Description::checkpoint_dtype)
      .def_ro("projections", &Description::projections)
      .def_ro("weight_bytes", &Description::weight_bytes)
      .def_ro("weight_bytes_per_token", &Description::weight_bytes_per_token)
      .def_ro("cache_layers", &Description::cache_layers)
      .def_ro("checkpoint_cache_codes", &Description::checkpoint_cache_codes)
      .def_ro("cache_bytes_per_token", &Description::cache_bytes_per_token)
      .def_ro("device_reason", &Description::device_reason)
      .def_ro("warnings", &Description::warnings)
      .def_ro("unused_tensors", &Description::unused_tensors);
}

}  // namespace narrowgauge::python
