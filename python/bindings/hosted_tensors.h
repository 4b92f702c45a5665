#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>

#include "bindings.h"
#include "core/matrix.h"
#include "narrowgauge/device.h"

namespace narrowgauge::python {

/// A framework's tensor of floats whose leading axes merge into rows. It lasts as long as that
/// tensor is unchanged.
struct HostedRows {
  std::span<const std::int64_t> shape;
  DType dtype = DType::f32;
  Device device;
  std::int64_t count = 0;
  Matrix matrix;
};

/// As a framework takes it.
struct HostedShape {
  nb::tuple extents;
  nb::tuple strides;

  /// Dense, with `columns` in place of the last extent.
  [[nodiscard]] static HostedShape dense(std::span<const std::int64_t> like, std::int64_t columns);
};

/// Reads and makes a framework's tensors, at a fraction of the cost of asking them in Python.
class HostedTensors {
 public:
  /// `exchange_api` is the capsule of DLPack's C interface. `empty(shape, strides, dtype)` makes a
  /// tensor.
  HostedTensors(const nb::capsule& exchange_api, nb::callable empty);

  /// Empty if the tensor is anything else.
  [[nodiscard]] std::optional<HostedRows> rows_of(nb::handle tensor) const;

  [[nodiscard]] std::byte* start_of(nb::handle tensor) const;

  /// `dtype` is the framework's own object.
  [[nodiscard]] nb::object empty(const HostedShape& shape, nb::handle dtype) const {
    return empty_(shape.extents, shape.strides, dtype);
  }

 private:
  int (*view_)(void* tensor, nb::dlpack::dltensor* view);
  nb::callable empty_;
};

}  // namespace narrowgauge::python
