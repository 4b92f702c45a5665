#include "narrowgauge/device.h"

#include <charconv>

#include "core/check.h"

namespace narrowgauge {

Device Device::named(std::string_view name) {
  if (name == "cpu") {
    return cpu();
  }
  if (name == "reference") {
    return reference();
  }
  if (name == "cuda") {
    return cuda();
  }
  constexpr std::string_view kIndexed = "cuda:";
  if (name.starts_with(kIndexed)) {
    const std::string_view digits = name.substr(kIndexed.size());
    const char* end = digits.data() + digits.size();
    int index = 0;
    const auto [stop, error] = std::from_chars(digits.data(), end, index);
    if (error == std::errc() && stop == end && index >= 0) {
      return cuda(index);
    }
  }
  throw InvalidArgument(
      concat("unknown device '", name, "'; choose from cpu, cuda, cuda:N, reference"));
}

std::string Device::name() const {
  if (kind == Kind::cuda) {
    return concat("cuda:", index);
  }
  return kind == Kind::cpu ? "cpu" : "reference";
}

}  // namespace narrowgauge
