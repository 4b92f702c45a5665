#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "narrowgauge/interchange.h"
#include "narrowgauge/weight_preparation.h"

namespace narrowgauge::python {
namespace {

void bind_preparation(nb::module_& module) {
  nb::class_<Shard>(module, "Shard").def(nb::init<std::int64_t, std::int64_t, std::int64_t>());

  module.def(
      "join", [](const std::vector<QuantizedWeight>& parts) { return join(parts); }, WithoutGil());
  module.def("pad", nb::overload_cast<const QuantizedWeight&, const Shape&>(&pad), WithoutGil());
  module.def("pad", nb::overload_cast<const Tensor&, const Shape&>(&pad), WithoutGil());
  module.def("column_parallel_shard", &column_parallel_shard, WithoutGil());
  module.def("row_parallel_shard", &row_parallel_shard, WithoutGil());
  module.def("reorder_head_major_qkv",
             nb::overload_cast<const QuantizedWeight&, std::int64_t>(&reorder_head_major_qkv),
             WithoutGil());
  module.def("reorder_head_major_qkv",
             nb::overload_cast<const Tensor&, std::int64_t>(&reorder_head_major_qkv), WithoutGil());
}

void bind_interchange(nb::module_& module) {
  nb::class_<ChannelQuantized>(module, "ChannelQuantized")
      .def_ro("codes", &ChannelQuantized::codes)
      .def_ro("scales", &ChannelQuantized::scales);
  nb::enum_<WordPacking>(module, "WordPacking")
      .value("bits4", WordPacking::bits4)
      .value("bits8", WordPacking::bits8)
      .value("awq", WordPacking::awq);
  nb::class_<MixedInputLayout>(module, "MixedInputLayout").def(nb::init<DType, int, int>());

  module.def("quantize_per_channel", &quantize_per_channel, WithoutGil());
  module.def("quantize_fp8_rowwise", &quantize_fp8_rowwise, nb::arg(), nb::arg().none(),
             WithoutGil());
  module.def("unpack_int32", &unpack_int32, WithoutGil());
  module.def("pack_int32", &pack_int32, WithoutGil());
  module.def("to_signed", &to_signed, WithoutGil());
  module.def("zero_offsets", &zero_offsets, WithoutGil());
  module.def("to_mixed_input_layout", &to_mixed_input_layout, WithoutGil());
  module.def("from_mixed_input_layout", &from_mixed_input_layout, WithoutGil());
  module.def("swizzle_scales", &swizzle_scales, WithoutGil());
  module.def("unswizzle_scales", &unswizzle_scales, WithoutGil());
  module.def("shuffle_rows", &shuffle_rows, WithoutGil());
  module.def("unshuffle_rows", &unshuffle_rows, WithoutGil());
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_preparation(module);
  bind_interchange(module);
}

}  // namespace narrowgauge::python
