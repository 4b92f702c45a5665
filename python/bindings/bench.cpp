#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bench/attention.h"
#include "bench/linear.h"
#include "bench/moe.h"
#include "bench/norm.h"
#include "bench/timing.h"
#include "bindings.h"

namespace narrowgauge::python {

void bind_bench(nb::module_& module) {
  using bench::LinearCase;
  nb::class_<LinearCase>(module, "LinearCase")
      .def(nb::init<>())
      .def_rw("scheme", &LinearCase::scheme)
      .def_rw("out_features", &LinearCase::out_features)
      .def_rw("in_features", &LinearCase::in_features)
      .def_rw("rows", &LinearCase::rows)
      .def_rw("dtype", &LinearCase::dtype)
      .def_rw("math", &LinearCase::math)
      .def_rw("kernel", &LinearCase::kernel);

  using bench::LinearTiming;
  nb::class_<LinearTiming>(module, "LinearTiming")
      .def_ro("rows", &LinearTiming::rows)
      .def_ro("kernel", &LinearTiming::kernel)
      .def_ro("refusal", &LinearTiming::refusal)
      .def_ro("seconds", &LinearTiming::seconds)
      .def_ro("prequantized_seconds", &LinearTiming::prequantized_seconds);

  using bench::LinearResult;
  nb::class_<LinearResult>(module, "LinearResult")
      .def_ro("packed_bytes", &LinearResult::packed_bytes)
      .def_ro("read_seconds", &LinearResult::read_seconds)
      .def_ro("timings", &LinearResult::timings);

  using bench::MoeCase;
  nb::class_<MoeCase>(module, "MoeCase")
      .def(nb::init<>())
      .def_rw("scheme", &MoeCase::scheme)
      .def_rw("experts", &MoeCase::experts)
      .def_rw("top_k", &MoeCase::top_k)
      .def_rw("hidden_size", &MoeCase::hidden_size)
      .def_rw("inner_size", &MoeCase::inner_size)
      .def_rw("tokens", &MoeCase::tokens)
      .def_rw("dtype", &MoeCase::dtype)
      .def_rw("math", &MoeCase::math)
      .def("experts_in_use", &MoeCase::experts_in_use)
      .def("cold_layers", &MoeCase::cold_layers);

  using bench::MoeTiming;
  nb::class_<MoeTiming>(module, "MoeTiming")
      .def_ro("tokens", &MoeTiming::tokens)
      .def_ro("seconds", &MoeTiming::seconds)
      .def_ro("read_seconds", &MoeTiming::read_seconds)
      .def_ro("up_kernel", &MoeTiming::up_kernel)
      .def_ro("down_kernel", &MoeTiming::down_kernel);

  using bench::AttentionCase;
  nb::class_<AttentionCase>(module, "AttentionCase")
      .def(nb::init<>())
      .def_rw("sequences", &AttentionCase::sequences)
      .def_rw("new_tokens", &AttentionCase::new_tokens)
      .def_rw("keys", &AttentionCase::keys)
      .def_rw("ragged", &AttentionCase::ragged)
      .def_rw("heads", &AttentionCase::heads)
      .def_rw("dtype", &AttentionCase::dtype)
      .def_rw("codes", &AttentionCase::codes)
      .def_rw("latent", &AttentionCase::latent)
      .def_rw("math", &AttentionCase::math)
      .def_rw("kernel", &AttentionCase::kernel)
      .def_prop_ro("operand_bytes", &AttentionCase::operand_bytes);

  module.def("time_attention", &bench::time_attention, WithoutGil());
  module.def("prepare_linear", &bench::prepare_linear, WithoutGil());
  module.def("time_linear", &bench::time_linear, WithoutGil());
  module.def("prepare_moe", &bench::prepare_moe, WithoutGil());
  module.def("time_moe", &bench::time_moe, WithoutGil());
  module.def("time_norm", &bench::time_norm, WithoutGil());
  module.def("read_seconds", &bench::read_seconds, WithoutGil());
  module.def("cold_copies", &bench::cold_copies);
}

}  // namespace narrowgauge::python
