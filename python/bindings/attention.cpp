#include "narrowgauge/attention.h"

#include <nanobind/stl/optional.h>

#include "bindings.h"

namespace narrowgauge::python {

void bind_attention(nb::module_& module) {
  nb::class_<AttentionStep>(module, "AttentionStep").def(nb::init<AttentionBatch, std::int64_t>());

  nb::class_<AttentionLimits>(module, "AttentionLimits")
      .def(nb::init<>())
      .def_rw("dtype", &AttentionLimits::dtype)
      .def_rw("rows", &AttentionLimits::rows)
      .def_rw("sequences", &AttentionLimits::sequences)
      .def_rw("keys", &AttentionLimits::keys)
      .def_rw("cache", &AttentionLimits::cache)
      .def_rw("layer", &AttentionLimits::layer)
      .def_rw("padded_rows", &AttentionLimits::padded_rows)
      .def_rw("key_masks", &AttentionLimits::key_masks)
      .def_rw("masks", &AttentionLimits::masks)
      .def_rw("trees", &AttentionLimits::trees)
      .def_rw("log_sums", &AttentionLimits::log_sums);

  using OptionalTensor = std::optional<Tensor>;
  nb::class_<AttentionInputs>(module, "AttentionInputs")
      .def(nb::init<Tensor, OptionalTensor, OptionalTensor>());

  using Step = const AttentionStep&;
  using Inputs = const AttentionInputs&;
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<const AttentionOptions&, Device>(), WithoutGil())
      .def_prop_ro("device", &Attention::device)
      .def_prop_ro("heads", &Attention::heads, nb::rv_policy::copy)
      .def("cache_layer", &Attention::cache_layer)
      .def("forward",
           nb::overload_cast<Context&, Step, Inputs, const Tensor&, const OptionalTensor&>(
               &Attention::forward, nb::const_),
           WithoutGil())
      .def(
          "forward_quantized",
          nb::overload_cast<Context&, Step, Inputs, const QuantizedTensor&, const QuantizeOptions&>(
              &Attention::forward, nb::const_),
          WithoutGil())
      .def("store", &Attention::store, WithoutGil())
      .def("prepare", &Attention::prepare, WithoutGil());
}

}  // namespace narrowgauge::python
