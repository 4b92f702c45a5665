#include "support/devices.h"

#include <cstdlib>
#include <string_view>

namespace narrowgauge::test {

void require_device(Device device) {
  try {
    static_cast<void>(Hardware::of(device));
  } catch (const DeviceError& error) {
    const char* required = std::getenv("NARROWGAUGE_REQUIRE_GPU");
    if (required != nullptr && std::string_view(required) == "1") {
      GTEST_FAIL() << error.what();
    }
    GTEST_SKIP() << error.what();
  }
}

std::string label_of(Device device) {
  return device.is_host() ? device.name() : "cuda";
}

}  // namespace narrowgauge::test
