#include "backends/cuda/driver.h"

namespace narrowgauge::cuda {
namespace {

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  require<DeviceError>(library != nullptr,
                       "cuda: no NVIDIA driver is installed (libcuda.so.1 cannot be loaded), so "
                       "there is no GPU to use");
  return {.library = library};
}

}  // namespace

const Driver& driver() {
  static const Driver kDriver = open_driver();
  return kDriver;
}

std::string describe(Status status) {
  const char* text = nullptr;
  driver().error_string.unchecked(status, &text);
  return concat(text != nullptr ? text : "unknown error", " (", static_cast<int>(status), ")");
}

int pointer_attribute(const void* address, PointerAttribute attribute) {
  int value = 0;
  void* destination = &value;
  driver().pointer_attributes(1, &attribute, &destination, address);
  return value;
}

}  // namespace narrowgauge::cuda
