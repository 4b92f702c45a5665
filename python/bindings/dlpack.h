#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "bindings.h"
#include "narrowgauge/device.h"

// DLPack's names for types and devices.
namespace narrowgauge::python {

/// Both are empty for what the library does not take.
[[nodiscard]] std::optional<DType> type_of(nb::dlpack::dtype dtype);
[[nodiscard]] std::optional<Device> device_of(nb::dlpack::device device);

[[nodiscard]] nb::dlpack::dtype dlpack_type(DType type);

}  // namespace narrowgauge::python
