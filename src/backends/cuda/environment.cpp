#include "backends/cuda/environment.h"

#include "backends/cuda/disk_cache.h"
#include "backends/cuda/driver.h"

namespace narrowgauge::cuda {

std::string Version::name() const {
  return concat(major, ".", minor);
}

Version driver_version() {
  int version = 0;
  driver().version(&version);
  return {.major = version / 1000, .minor = version % 1000 / 10};
}

int device_count() {
  const Status status = driver().init.unchecked(0);
  if (status == Status::no_device) {
    return 0;
  }
  require<DeviceError>(status == Status::success,
                       "cuda: the NVIDIA driver does not start: ", describe(status));
  int count = 0;
  driver().device_count(&count);
  return count;
}

CacheStatus cache_status() {
  return DiskCache::from_environment().status();
}

}  // namespace narrowgauge::cuda
