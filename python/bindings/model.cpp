#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "layers/host_exchange.h"
#include "model/generation/check.h"
#include "model/model_impl.h"
#include "model/random_model.h"
#include "model/verify.h"
#include "narrowgauge/generation.h"

namespace narrowgauge::python {
namespace {

using Tokens = std::vector<std::int32_t>;

void bind_loading(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<>())
      .def_rw("device", &LoadOptions::device)
      .def_rw("scheme", &LoadOptions::scheme)
      .def_rw("head_scheme", &LoadOptions::head_scheme)
      .def_rw("dtype", &LoadOptions::dtype)
      .def_rw("math", &LoadOptions::math)
      .def_rw("weight_only", &LoadOptions::weight_only)
      .def_rw("cache_codes", &LoadOptions::cache_codes)
      .def_rw("adapter", &LoadOptions::adapter)
      .def_rw("max_context", &LoadOptions::max_context)
      .def_rw("threads", &LoadOptions::threads)
      .def_rw("parallel", &LoadOptions::parallel)
      .def_rw("progress", &LoadOptions::progress);

  nb::class_<Model>(module, "Model")
      .def_prop_ro("description", &Model::description)
      .def(
          "first_ranks_number",
          [](const Model& model, std::uint64_t own) {
            return first_ranks_number(model.impl().parallel, own, model.device());
          },
          WithoutGil())
      .def(
          "logits",
          [](const Model& model, Context& context, const Tokens& tokens) {
            return model.logits(context, tokens);
          },
          WithoutGil())
      .def(
          "hidden_states",
          [](const Model& model, Context& context, const Tokens& tokens) {
            return model.hidden_states(context, tokens);
          },
          WithoutGil());

  module.def("load_model", &load_model, WithoutGil());
  module.def("describe_model", &describe_model, WithoutGil());
  module.def("describe_random_model", &describe_random_model);
  module.def("random_model_names", &random_model_names);
  module.def(
      "make_random_model",
      [](std::string_view name, const LoadOptions& options) {
        return make_random_model(name, options);
      },
      WithoutGil());
}

void bind_verification(nb::module_& module) {
  nb::class_<Deviation>(module, "Deviation")
      .def_ro("error", &Deviation::error)
      .def_ro("tolerance", &Deviation::tolerance)
      .def_prop_ro("is_excessive", &Deviation::is_excessive);

  nb::class_<LayerCheck>(module, "LayerCheck")
      .def_ro("name", &LayerCheck::name)
      .def_ro("median", &LayerCheck::median)
      .def_ro("worst", &LayerCheck::worst)
      .def_ro("worst_token", &LayerCheck::worst_token)
      .def_ro("reference_is_finite", &LayerCheck::reference_is_finite)
      .def_prop_ro("diverges", &LayerCheck::diverges);

  module.def("verify_model", &verify_model, WithoutGil());
}

void bind_generation(nb::module_& module) {
  nb::class_<GenerationOptions>(module, "GenerationOptions")
      .def(nb::init<>())
      .def_rw("max_tokens", &GenerationOptions::max_tokens)
      .def_rw("temperature", &GenerationOptions::temperature)
      .def_rw("top_k", &GenerationOptions::top_k)
      .def_rw("top_p", &GenerationOptions::top_p)
      .def_rw("seed", &GenerationOptions::seed)
      .def_rw("stop_tokens", &GenerationOptions::stop_tokens)
      .def_rw("ignore_model_stop_tokens", &GenerationOptions::ignore_model_stop_tokens)
      .def_rw("beams", &GenerationOptions::beams)
      .def_rw("length_penalty", &GenerationOptions::length_penalty)
      .def_rw("draft", &GenerationOptions::draft)
      .def_rw("draft_tokens", &GenerationOptions::draft_tokens);

  module.def("check_generation_options", &check_generation_options);
  module.def("check_generation",
             [](const ModelDescription& model, const std::vector<Tokens>& prompts,
                const GenerationOptions& options) { check_generation(model, prompts, options); });

  nb::enum_<FinishReason>(module, "FinishReason")
      .value("stop_token", FinishReason::stop_token)
      .value("max_tokens", FinishReason::max_tokens)
      .value("context_full", FinishReason::context_full);

  nb::class_<DraftCounts>(module, "DraftCounts")
      .def_ro("proposed", &DraftCounts::proposed)
      .def_ro("accepted", &DraftCounts::accepted);

  nb::class_<Generator>(module, "Generator")
      .def(nb::init<const Model&, Context&, const std::vector<Tokens>&, const GenerationOptions&>(),
           nb::keep_alive<1, 3>(), WithoutGil())
      .def("next", &Generator::next, WithoutGil())
      .def("poll", &Generator::poll, WithoutGil())
      .def("finish_reason", &Generator::finish_reason)
      .def("draft_counts", &Generator::draft_counts);
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_loading(module);
  bind_verification(module);
  bind_generation(module);
}

}  // namespace narrowgauge::python
