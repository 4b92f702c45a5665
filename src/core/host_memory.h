#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace narrowgauge {

/// Streaming weights through 4 KiB pages is bound by TLB misses. The advice may be declined.
void advise_huge_pages(void* memory, std::size_t bytes);

/// Uninitialised and aligned to 256 bytes; never null. Throws `DeviceError` if memory is exhausted.
[[nodiscard]] std::shared_ptr<void> allocate_host(std::int64_t bytes);

/// What the system could give without swapping.
[[nodiscard]] std::int64_t available_host_bytes();

}  // namespace narrowgauge
