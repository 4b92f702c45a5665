#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "bindings.h"
#include "checkpoint/writers/dequantize.h"
#include "model/describe_checkpoint.h"

namespace narrowgauge::python {

void bind_checkpoints(nb::module_& module) {
  nb::class_<DeclaredFormat>(module, "DeclaredFormat")
      .def_ro("scheme", &DeclaredFormat::scheme)
      .def_ro("traits", &DeclaredFormat::traits)
      .def_ro("modules", &DeclaredFormat::modules);

  nb::class_<QuantizationSummary>(module, "QuantizationSummary")
      .def_ro("method", &QuantizationSummary::method)
      .def_ro("formats", &QuantizationSummary::formats)
      .def_ro("skipped", &QuantizationSummary::skipped)
      .def_ro("kv_cache", &QuantizationSummary::kv_cache);

  using Description = CheckpointDescription;
  nb::class_<Description>(module, "CheckpointDescription")
      .def_ro("architecture", &Description::architecture)
      .def_ro("quantization", &Description::quantization)
      .def_ro("architecture_obstacle", &Description::architecture_obstacle)
      .def_ro("weights_obstacle", &Description::weights_obstacle);

  nb::class_<PlainOptions>(module, "PlainOptions")
      .def(nb::init<>())
      .def_rw("dtype", &PlainOptions::dtype)
      .def_rw("force", &PlainOptions::force)
      .def_rw("progress", &PlainOptions::progress);

  module.def("describe_checkpoint", &describe_checkpoint, WithoutGil());
  module.def("describe_configs", &describe_configs, WithoutGil());
  module.def(
      "check_quantization",
      [](const std::filesystem::path& folder) { std::ignore = declared_reader(folder); },
      WithoutGil());
  module.def("write_plain_checkpoint", &write_plain_checkpoint, WithoutGil());
}

}  // namespace narrowgauge::python
