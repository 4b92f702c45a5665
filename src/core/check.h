#pragma once

#include <ostream>
#include <sstream>
#include <string>

#include "narrowgauge/error.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

std::ostream& operator<<(std::ostream& stream, DType type);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

template <class... Parts>
[[nodiscard]] std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// Throws the concatenated `message` unless `condition` holds.
template <class Exception = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw Exception(concat(message...));
  }
}

}  // namespace narrowgauge
