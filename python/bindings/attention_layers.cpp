#include "narrowgauge/attention_layers.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "narrowgauge/attention_shards.h"

namespace narrowgauge::python {
namespace {

using Adapters = std::vector<AdaptedRows>;

template <class Layer, class Input>
void forward_attention(const Layer& layer, Context& context, const AttentionStep& step,
                       const Input& x, const Tensor& y, const Adapters& adapters, bool skip) {
  layer.forward(context, step, x, y, {.adapters = adapters, .skip = skip});
}

template <class Input>
void store(const CrossAttention& layer, Context& context, const AttentionStep& step,
           const Input& encoded, const Adapters& adapters) {
  layer.store(context, step, encoded, adapters);
}

std::vector<WeightAndBias> shard_inputs(const AttentionOptions& options,
                                        const std::vector<WeightAndBias>& inputs) {
  return shard_attention_inputs(options, inputs);
}

template <class Layer>
nb::class_<Layer> bind_layer(nb::module_& module, const char* name) {
  return nb::class_<Layer>(module, name)
      .def(nb::init<const AttentionOptions&, const AttentionWeights&>(), WithoutGil())
      .def("attention", &Layer::attention, nb::rv_policy::copy)
      .def("forward", forward_attention<Layer, Tensor>, WithoutGil())
      .def("forward", forward_attention<Layer, QuantizedTensor>, WithoutGil())
      .def("prepare", &Layer::prepare, WithoutGil());
}

}  // namespace

void bind_attention_layers(nb::module_& module) {
  nb::class_<AttentionProjections>(module, "AttentionProjections")
      .def(nb::init<std::vector<Linear>, Linear>());
  nb::class_<InnerNorm>(module, "InnerNorm").def(nb::init<NormKind, float, NormTensors>());
  nb::class_<AttentionWeights>(module, "AttentionWeights")
      .def(nb::init<AttentionProjections>())
      .def_rw("inner_norm", &AttentionWeights::inner_norm)
      .def_rw("vision", &AttentionWeights::vision);
  nb::class_<AdaptedRows>(module, "AdaptedRows")
      .def(nb::init<std::int64_t, std::vector<Adapter>>());

  nb::class_<WeightAndBias>(module, "WeightAndBias")
      .def(nb::init<QuantizedWeight, std::optional<Tensor>>())
      .def_ro("weight", &WeightAndBias::weight, nb::rv_policy::copy)
      .def_ro("bias", &WeightAndBias::bias, nb::rv_policy::copy);
  module.def("shard_attention_inputs", shard_inputs, WithoutGil());
  module.def("shard_attention_output", shard_attention_output, WithoutGil());

  bind_layer<SelfAttention>(module, "SelfAttention");
  bind_layer<CrossAttention>(module, "CrossAttention")
      .def("store", store<Tensor>, WithoutGil())
      .def("store", store<QuantizedTensor>, WithoutGil());
}

}  // namespace narrowgauge::python
