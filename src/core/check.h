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

/// "a, b, c"
template <class Range>
[[nodiscard]] std::string comma_separated(Range&& items) {
  std::string text;
  for (const auto& item : items) {
    text += concat(text.empty() ? "" : ", ", item);
  }
  return text;
}

/// Throws the concatenated `message` unless `condition` holds.
template <class Exception = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw Exception(concat(message...));
  }
}

}  // namespace narrowgauge
