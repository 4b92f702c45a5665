#include "core/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

#include "core/check.h"

namespace narrowgauge {

std::shared_ptr<void> allocate_host(std::int64_t bytes) {
  constexpr std::int64_t kAlignment = 256;
  constexpr std::int64_t kHugePage = std::int64_t{2} << 20;

  const bool large = bytes >= kHugePage;
  void* memory = nullptr;
  const int failure =
      posix_memalign(&memory, large ? kHugePage : kAlignment, std::max<std::int64_t>(bytes, 1));
  require<DeviceError>(failure == 0, "out of host memory: cannot allocate ", bytes, " bytes");
  if (large) {
    // Streaming weights through 4 KiB pages is bound by TLB misses. The advice may be declined.
    madvise(memory, bytes, MADV_HUGEPAGE);
  }
  return {memory, std::free};
}

std::int64_t available_host_bytes() {
  std::ifstream meminfo("/proc/meminfo");
  std::string field;
  std::int64_t kibibytes = 0;
  while (meminfo >> field >> kibibytes) {
    if (field == "MemAvailable:") {
      return kibibytes * 1024;
    }
    meminfo.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  throw DeviceError("cannot read MemAvailable from /proc/meminfo");
}

}  // namespace narrowgauge
