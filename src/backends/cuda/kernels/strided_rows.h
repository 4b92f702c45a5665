#pragma once

#include "integers.h"

namespace narrowgauge::device {

/// The device's view of a `Matrix`.
struct StridedRows {
  void* data;
  i64 row_bytes;

  template <class T>
  [[nodiscard]] T* row(i64 index) const {
    return reinterpret_cast<T*>(static_cast<u8*>(data) + index * row_bytes);
  }

  [[nodiscard]] bool is_aligned() const {
    return (reinterpret_cast<u64>(data) | static_cast<u64>(row_bytes)) % 16 == 0;
  }
};

}  // namespace narrowgauge::device
