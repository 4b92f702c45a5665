#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"
#include "narrowgauge/joint_attention.h"
#include "narrowgauge/latent_attention.h"

namespace narrowgauge::python {
namespace {

std::pair<Tensor, Tensor> split(const QuantizedWeight& weight, std::int64_t heads,
                                std::int64_t key_channels) {
  const LatentExpansion expansion = split_key_value_up(weight, heads, key_channels);
  return {expansion.keys, expansion.values};
}

void bind_latent(nb::module_& module) {
  nb::class_<Compression>(module, "Compression").def(nb::init<Linear, Tensor>());
  nb::class_<LatentWeights>(module, "LatentWeights")
      .def(nb::init<std::optional<Compression>, Linear, Compression, QuantizedWeight, Linear>());
  nb::class_<LatentOptions>(module, "LatentOptions")
      .def(nb::init<std::int64_t, std::optional<Rope>, float, ScoreOptions, MaskOptions,
                    std::optional<DType>, Parallel>());
  nb::class_<LatentAttention>(module, "LatentAttention")
      .def(nb::init<const LatentWeights&, const LatentOptions&>(), WithoutGil())
      .def_prop_ro("device", &LatentAttention::device)
      .def("cache_layer", &LatentAttention::cache_layer)
      .def("forward", &LatentAttention::forward, WithoutGil())
      .def("prepare", &LatentAttention::prepare, WithoutGil());
  module.def("split_key_value_up", split, WithoutGil());
}

void bind_joint(nb::module_& module) {
  using Role = JointStream::Role;
  nb::enum_<Role>(module, "JointRole")
      .value("both", Role::both)
      .value("queries", Role::queries)
      .value("keys_and_values", Role::keys_and_values);
  nb::class_<InputNorm>(module, "InputNorm")
      .def(nb::init<std::optional<std::int64_t>, float, NormTensors>());
  nb::class_<JointStream>(module, "JointStream")
      .def(nb::init<Role, std::optional<InputNorm>, std::vector<Linear>,
                    std::optional<QueryKeyNorm>, std::optional<Linear>>());
  nb::class_<JointOptions>(module, "JointOptions")
      .def(nb::init<Heads, std::optional<float>, bool, bool, float, Parallel>());
  nb::class_<JointRows>(module, "JointRows")
      .def(nb::init<AttentionBatch, Tensor, std::optional<Tensor>>());
  nb::class_<JointAttention>(module, "JointAttention")
      .def(nb::init<const JointOptions&, const JointStream&, const std::optional<JointStream>&>(),
           WithoutGil())
      .def_prop_ro("device", &JointAttention::device)
      .def("forward", &JointAttention::forward, WithoutGil())
      .def("prepare", &JointAttention::prepare, WithoutGil());
}

}  // namespace

void bind_attention_variants(nb::module_& module) {
  bind_latent(module);
  bind_joint(module);
}

}  // namespace narrowgauge::python
