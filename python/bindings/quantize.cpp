#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "quantize/model_quantizer.h"

namespace narrowgauge::python {
namespace {

void bind_recipe(nb::module_& module) {
  nb::enum_<Method>(module, "Method")
      .value("rtn", Method::rtn)
      .value("gptq", Method::gptq)
      .value("awq", Method::awq)
      .value("smoothquant", Method::smoothquant);

  nb::class_<SchemeOverride>(module, "SchemeOverride").def(nb::init<std::string, Scheme>());

  nb::class_<Recipe>(module, "Recipe")
      .def_rw("scheme", &Recipe::scheme)
      .def_rw("head_scheme", &Recipe::head_scheme)
      .def_rw("overrides", &Recipe::overrides)
      .def_rw("method", &Recipe::method)
      .def_rw("clip", &Recipe::clip)
      .def_rw("act_order", &Recipe::act_order)
      .def_rw("smoothing_strength", &Recipe::smoothing_strength)
      .def_rw("static_activations", &Recipe::static_activations)
      .def_rw("cache_codes", &Recipe::cache_codes);
}

void bind_quantize_options(nb::module_& module) {
  nb::class_<OutputOptions>(module, "OutputOptions")
      .def_rw("folder", &OutputOptions::folder)
      .def_rw("force", &OutputOptions::force)
      .def_rw("resume", &OutputOptions::resume);

  nb::class_<OwnText>(module, "OwnText")
      .def_rw("samples", &OwnText::samples)
      .def_rw("length", &OwnText::length)
      .def_rw("start", &OwnText::start);

  nb::class_<QuantizerOptions>(module, "QuantizerOptions")
      .def(nb::init<>())
      .def_rw("recipe", &QuantizerOptions::recipe)
      .def_rw("output", &QuantizerOptions::output)
      .def_rw("own_text", &QuantizerOptions::own_text)
      .def_rw("samples", &QuantizerOptions::samples)
      .def_rw("device", &QuantizerOptions::device)
      .def_rw("dtype", &QuantizerOptions::dtype)
      .def_rw("threads", &QuantizerOptions::threads);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  bind_recipe(module);
  bind_quantize_options(module);

  nb::class_<QuantizerReport>(module, "QuantizerReport")
      .def_ro("device", &QuantizerReport::device)
      .def_ro("dtype", &QuantizerReport::dtype)
      .def_ro("layout", &QuantizerReport::layout)
      .def_ro("schemes", &QuantizerReport::schemes)
      .def_ro("samples", &QuantizerReport::samples)
      .def_ro("tokens", &QuantizerReport::tokens)
      .def_ro("parts", &QuantizerReport::parts)
      .def_ro("resumed_parts", &QuantizerReport::resumed_parts)
      .def_ro("unreached_experts", &QuantizerReport::unreached_experts)
      .def_ro("warnings", &QuantizerReport::warnings);

  nb::class_<ModelQuantizer>(module, "ModelQuantizer")
      .def(nb::init<const std::filesystem::path&, QuantizerOptions>(), WithoutGil())
      .def_prop_ro("report", &ModelQuantizer::report, nb::rv_policy::copy)
      .def("write_text", &ModelQuantizer::write_text, WithoutGil())
      .def("run", &ModelQuantizer::run, WithoutGil());
}

}  // namespace narrowgauge::python
