#pragma once

#include <nanobind/nanobind.h>

// The private module `narrowgauge._core`. Devices and element types cross as their names.
namespace narrowgauge::python {

namespace nb = nanobind;

/// Lets other Python threads run during a call.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_errors();
void bind_tensors(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_description(nb::module_& module);
void bind_model(nb::module_& module);
void bind_bench(nb::module_& module);

}  // namespace narrowgauge::python
