#include "core/check.h"

namespace narrowgauge {

std::ostream& operator<<(std::ostream& stream, DType type) {
  return stream << name_of(type);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << device.name();
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << '[' << comma_separated(shape) << ']';
}

}  // namespace narrowgauge
