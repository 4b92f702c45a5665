#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "narrowgauge/dtype.h"
#include "narrowgauge/error.h"

template <>
struct nanobind::detail::type_caster<narrowgauge::DType> {
  NB_TYPE_CASTER(narrowgauge::DType, const_name("str"))

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<std::string_view> name;
    if (!name.from_python(source, flags, cleanup)) {
      return false;
    }
    try {
      value = narrowgauge::dtype_named(name.value);
      return true;
    } catch (const narrowgauge::InvalidArgument&) {
      return false;
    }
  }

  static handle from_cpp(narrowgauge::DType type, rv_policy policy,
                         cleanup_list* cleanup) noexcept {
    return make_caster<std::string_view>::from_cpp(narrowgauge::name_of(type), policy, cleanup);
  }
};

// The private module `narrowgauge._core`. Devices and element types cross as their names.
namespace narrowgauge::python {

namespace nb = nanobind;

/// Lets other Python threads run during a call.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_errors();
void bind_tensors(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_parallel(nb::module_& module);
void bind_formats(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_adapter(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_hosted_workspace(nb::module_& module);
void bind_hosted(nb::module_& module);
void bind_hosted_linear(nb::module_& module);
void bind_hosted_attention(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_attention_options(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_attention_layers(nb::module_& module);
void bind_attention_variants(nb::module_& module);
void bind_description(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_relay(nb::module_& module);
void bind_stored_modules(nb::module_& module);
void bind_evaluate(nb::module_& module);
void bind_model(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_bench(nb::module_& module);

}  // namespace narrowgauge::python
