#include "narrowgauge/attention_options.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "bindings.h"
#include "narrowgauge/attention_tables.h"

namespace narrowgauge::python {
namespace {

using Count = std::int64_t;

void bind_rope(nb::module_& module) {
  using Factors = std::vector<float>;
  nb::class_<Rope::Linear>(module, "LinearScaling").def(nb::init<float>());
  nb::class_<Rope::Dynamic>(module, "DynamicScaling").def(nb::init<float, Count>());
  nb::class_<Rope::Llama3>(module, "Llama3Scaling").def(nb::init<float, float, float, Count>());
  nb::class_<Rope::Yarn>(module, "YarnScaling")
      .def(nb::init<float, float, float, Count, bool>())
      .def("gain", &Rope::Yarn::gain);
  nb::class_<Rope::LongRope>(module, "LongRopeScaling")
      .def(nb::init<Factors, Factors, Count, float>());

  nb::enum_<Rope::Pairing>(module, "Pairing")
      .value("halves", Rope::Pairing::halves)
      .value("adjacent", Rope::Pairing::adjacent)
      .value("two_dimensional", Rope::Pairing::two_dimensional);
  nb::class_<Rope::Sections>(module, "RopeSections").def(nb::init<std::vector<Count>, bool>());

  nb::class_<Rope>(module, "Rope")
      .def(nb::init<>())
      .def_rw("width", &Rope::width)
      .def_rw("base", &Rope::base)
      .def_rw("scaling", &Rope::scaling)
      .def_rw("amplitude", &Rope::amplitude)
      .def_rw("pairing", &Rope::pairing)
      .def_rw("first_channel", &Rope::first_channel)
      .def_rw("sections", &Rope::sections);
}

void bind_norm(nb::module_& module) {
  nb::enum_<HeadNorm::Span>(module, "NormSpan")
      .value("head", HeadNorm::Span::head)
      .value("distinct_heads", HeadNorm::Span::distinct_heads)
      .value("all_heads", HeadNorm::Span::all_heads);
  nb::class_<HeadNorm>(module, "HeadNorm").def(nb::init<NormKind, float, HeadNorm::Span>());
  nb::class_<NormTensors>(module, "NormTensors")
      .def(nb::init<>())
      .def_rw("weight", &NormTensors::weight)
      .def_rw("bias", &NormTensors::bias);
  nb::class_<QueryKeyNorm>(module, "QueryKeyNorm")
      .def(nb::init<HeadNorm, NormTensors, NormTensors>());
}

void bind_score(nb::module_& module) {
  nb::class_<AlibiBias>(module, "AlibiBias").def(nb::init<Tensor>());
  nb::class_<RelativeBuckets>(module, "RelativeBuckets").def(nb::init<Count, Count, bool>());
  nb::class_<RelativeBias>(module, "RelativeBias").def(nb::init<Tensor, RelativeBuckets>());
  nb::class_<PairBias>(module, "PairBias").def(nb::init<Tensor>());
  nb::class_<ScoreOptions>(module, "ScoreOptions")
      .def(nb::init<>())
      .def_rw("scale", &ScoreOptions::scale)
      .def_rw("logn_length", &ScoreOptions::logn_length)
      .def_rw("softcap", &ScoreOptions::softcap)
      .def_rw("bias", &ScoreOptions::bias)
      .def_rw("sinks", &ScoreOptions::sinks);
}

void bind_mask(nb::module_& module) {
  nb::enum_<MaskExtent>(module, "MaskExtent")
      .value("causal", MaskExtent::causal)
      .value("prefix", MaskExtent::prefix)
      .value("all", MaskExtent::all)
      .value("cross", MaskExtent::cross);
  nb::class_<Window>(module, "Window").def(nb::init<Count, Count, bool>());
  nb::class_<BlockSparsity>(module, "BlockSparsity")
      .def(nb::init<std::int32_t, std::int32_t, std::int32_t, std::int32_t>());
  nb::class_<MaskOptions>(module, "MaskOptions")
      .def(nb::init<>())
      .def_rw("extent", &MaskOptions::extent)
      .def_rw("window", &MaskOptions::window)
      .def_rw("sparsity", &MaskOptions::sparsity);
}

using Positions = nb::ndarray<const std::int32_t, nb::c_contig, nb::device::cpu>;

std::pair<Tensor, Tensor> cos_and_sin(const Rope& rope, const Positions& positions,
                                      std::optional<Count> length) {
  const RopeTables tables =
      rope_tables(rope, std::span(positions.data(), positions.size()), length);
  return {tables.cos, tables.sin};
}

void bind_tables(nb::module_& module) {
  nb::class_<MaskSubject>(module, "MaskSubject").def(nb::init<Count, Count, Count, Count>());
  module.def("rope_tables", cos_and_sin);
  module.def("alibi_slopes", alibi_slopes);
  module.def("buckets_by_distance", buckets_by_distance);
  module.def("build_mask", build_mask, WithoutGil());
  module.def("pack_mask", pack_mask, WithoutGil());
}

}  // namespace

void bind_attention_options(nb::module_& module) {
  bind_rope(module);
  bind_norm(module);
  bind_score(module);
  bind_mask(module);
  bind_tables(module);

  nb::class_<Heads>(module, "Heads")
      .def(nb::init<Count, Count, Count, std::optional<Count>>())
      .def_rw("query", &Heads::query)
      .def_rw("key_value", &Heads::key_value)
      .def_rw("size", &Heads::size)
      .def_prop_ro("value_size", &Heads::value_size);
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def(nb::init<Heads>())
      .def_rw("latent", &AttentionOptions::latent)
      .def_rw("clip", &AttentionOptions::clip)
      .def_rw("norm", &AttentionOptions::norm)
      .def_rw("rope", &AttentionOptions::rope)
      .def_rw("score", &AttentionOptions::score)
      .def_rw("mask", &AttentionOptions::mask)
      .def_rw("math", &AttentionOptions::math)
      .def_rw("parallel", &AttentionOptions::parallel);
}

}  // namespace narrowgauge::python
