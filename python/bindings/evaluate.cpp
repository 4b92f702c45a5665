#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "evaluate/evaluation.h"

namespace narrowgauge::python {

void bind_evaluate(nb::module_& module) {
  nb::class_<Subject>(module, "Subject").def(nb::init<std::filesystem::path, LoadOptions>());

  nb::class_<Agreement>(module, "Agreement")
      .def_ro("reference_perplexity", &Agreement::reference_perplexity)
      .def_ro("divergence", &Agreement::divergence)
      .def_ro("divergence_p99", &Agreement::divergence_p99)
      .def_ro("top1", &Agreement::top1);

  nb::class_<LayerError>(module, "LayerError")
      .def_ro("name", &LayerError::name)
      .def_ro("own", &LayerError::own)
      .def_ro("accumulated", &LayerError::accumulated);

  nb::class_<Quality>(module, "Quality")
      .def_ro("tokens", &Quality::tokens)
      .def_ro("perplexity", &Quality::perplexity)
      .def_ro("agreement", &Quality::agreement)
      .def_ro("layers", &Quality::layers);

  nb::class_<EvaluationOptions>(module, "EvaluationOptions")
      .def(nb::init<>())
      .def_rw("by_layer", &EvaluationOptions::by_layer)
      .def_rw("state_bytes", &EvaluationOptions::state_bytes)
      .def_rw("progress", &EvaluationOptions::progress);

  nb::class_<Evaluation>(module, "Evaluation")
      .def(nb::init<const std::vector<Subject>&, const std::optional<Subject>&>(),
           nb::arg("models"), nb::arg("reference").none(), WithoutGil())
      .def("descriptions", &Evaluation::descriptions)
      .def("run", &Evaluation::run, WithoutGil());
}

}  // namespace narrowgauge::python
