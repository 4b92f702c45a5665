#include "core/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kHugePage = std::int64_t{2} << 20;

}  // namespace

void advise_huge_pages(void* memory, std::size_t bytes) {
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
}

std::shared_ptr<void> allocate_host(std::int64_t bytes) {
  constexpr std::int64_t kAlignment = 256;

  const bool large = bytes >= kHugePage;
  void* memory = nullptr;
  const int failure =
      posix_memalign(&memory, large ? kHugePage : kAlignment, std::max<std::int64_t>(bytes, 1));
  require<DeviceError>(failure == 0, "out of host memory: cannot allocate ", bytes, " bytes");
  if (large) {
    advise_huge_pages(memory, bytes);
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
