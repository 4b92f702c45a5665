#pragma once

#include <cstdint>
#include <utility>

#include "narrowgauge/tensor.h"

namespace narrowgauge::python {

/// As `data_ptr()` gives it. DLPack would cost more than a small product does, so hot calls pass
/// these, and their Python wrapper answers for the memory.
using Address = std::uintptr_t;

template <class Element>
[[nodiscard]] Element* pointer_at(Address address) {
  return reinterpret_cast<Element*>(address);
}

[[nodiscard]] inline Tensor dense_at(Address address, DType dtype, Shape shape, Device device) {
  return Tensor::view(pointer_at<void>(address), dtype, std::move(shape), {.device = device});
}

}  // namespace narrowgauge::python
