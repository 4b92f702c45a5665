#include "narrowgauge/moe.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace narrowgauge::python {
namespace {

void bind_routing(nb::module_& module) {
  nb::enum_<RouterScore>(module, "RouterScore")
      .value("softmax", RouterScore::softmax)
      .value("sigmoid", RouterScore::sigmoid)
      .value("sparse_mixer", RouterScore::sparse_mixer);
  nb::enum_<GroupRank>(module, "GroupRank")
      .value("best", GroupRank::best)
      .value("best_two", GroupRank::best_two);

  nb::class_<Routing>(module, "Routing")
      .def(nb::init<>())
      .def_rw("top_k", &Routing::top_k)
      .def_rw("score", &Routing::score)
      .def_rw("groups", &Routing::groups)
      .def_rw("kept_groups", &Routing::kept_groups)
      .def_rw("group_rank", &Routing::group_rank)
      .def_rw("renormalize", &Routing::renormalize)
      .def_rw("factor", &Routing::factor)
      .def_rw("mixer_epsilon", &Routing::mixer_epsilon);
  nb::class_<RoutingSizes>(module, "RoutingSizes")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t, float>());
  module.def("routing_named", &routing_named);
}

void bind_parts(nb::module_& module) {
  nb::class_<MoeRouter>(module, "MoeRouter")
      .def(nb::init<QuantizedWeight, Routing>())
      .def_ro("routing", &MoeRouter::routing)
      .def_rw("bias", &MoeRouter::bias)
      .def_rw("selection_bias", &MoeRouter::selection_bias);

  nb::class_<ClampedGate>(module, "ClampedGate").def(nb::init<float, float>());
  nb::class_<MoeExperts>(module, "MoeExperts")
      .def(nb::init<>())
      .def_rw("gate", &MoeExperts::gate)
      .def_rw("up", &MoeExperts::up)
      .def_rw("down", &MoeExperts::down)
      .def_rw("gate_bias", &MoeExperts::gate_bias)
      .def_rw("up_bias", &MoeExperts::up_bias)
      .def_rw("down_bias", &MoeExperts::down_bias)
      .def_rw("activation", &MoeExperts::activation)
      .def_rw("clamped_gate", &MoeExperts::clamped_gate);

  nb::class_<MoeOptions>(module, "MoeOptions")
      .def(nb::init<>())
      .def_rw("router", &MoeOptions::router)
      .def_rw("shared", &MoeOptions::shared)
      .def_rw("shared_gate", &MoeOptions::shared_gate)
      .def_rw("math", &MoeOptions::math)
      .def_rw("parallel", &MoeOptions::parallel);
}

void bind_adapters(nb::module_& module) {
  nb::class_<MoeAdapterPart>(module, "MoeAdapterPart").def(nb::init<Tensor, Tensor, float>());
  nb::class_<MoeAdapterParts>(module, "MoeAdapterParts")
      .def(nb::init<>())
      .def_rw("gate", &MoeAdapterParts::gate)
      .def_rw("up", &MoeAdapterParts::up)
      .def_rw("down", &MoeAdapterParts::down)
      .def_rw("router", &MoeAdapterParts::router);
  nb::class_<MoeAdapter>(module, "MoeAdapter")
      .def(nb::init<const Moe&, const MoeAdapterParts&>(), WithoutGil())
      .def("prepare", &MoeAdapter::prepare, WithoutGil());
  nb::class_<MoeAdapterRun>(module, "MoeAdapterRun")
      .def(nb::init<std::int64_t, std::optional<MoeAdapter>>(), nb::arg("rows"),
           nb::arg("adapter").none());
}

void forward_mixture(const Moe& layer, Context& context, const Tensor& x, const Tensor& y,
                     const std::optional<MoeRoutes>& given, const std::optional<MoeRoutes>& chosen,
                     const std::vector<MoeAdapterRun>& adapters) {
  layer.forward(context, x, y,
                {.given_routes = given, .chosen_routes = chosen, .adapters = adapters});
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_routing(module);
  bind_parts(module);
  bind_adapters(module);

  nb::class_<MoeRoutes>(module, "MoeRoutes").def(nb::init<Tensor, Tensor>());
  nb::class_<MoeKernels>(module, "MoeKernels")
      .def_ro("up", &MoeKernels::up)
      .def_ro("down", &MoeKernels::down);
  nb::class_<Moe>(module, "Moe")
      .def(nb::init<const MoeExperts&, Device, const MoeOptions&>(), WithoutGil())
      .def_prop_ro("experts", &Moe::experts)
      .def_prop_ro("hidden_size", &Moe::hidden_size)
      .def("forward", forward_mixture, WithoutGil())
      .def("prepare", &Moe::prepare, WithoutGil())
      .def("explain", &Moe::explain);
}

}  // namespace narrowgauge::python
