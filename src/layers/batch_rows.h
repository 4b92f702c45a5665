#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "layers/arguments.h"

namespace narrowgauge {

/// Checks the activations of a call, which have a row for each of its batch's, and share a type.
struct BatchRows {
  std::int64_t count = 0;
  DType dtype = DType::f32;
  Device device;

  [[nodiscard]] CheckedRows input(const Tensor& tensor, std::string_view what,
                                  std::int64_t columns) const {
    check(tensor, what, columns);
    return CheckedRows::input(tensor, what, device);
  }

  [[nodiscard]] CheckedRows output(const Tensor& tensor, std::string_view what,
                                   std::int64_t columns) const {
    check(tensor, what, columns);
    return CheckedRows::output(tensor, what, device);
  }

  void check(const Tensor& tensor, std::string_view what, std::int64_t columns) const {
    check_float(tensor.dtype(), what);
    require(tensor.dtype() == dtype, what, " must be ", dtype, " like the other tensors, got ",
            tensor.dtype());
    require(!tensor.shape().empty() && columns_of(tensor) == columns && rows_of(tensor) == count,
            what, " must be [..., ", columns, "] with the batch's ", count, " rows, got ",
            tensor.shape());
  }
};

}  // namespace narrowgauge
