#pragma once

#include <cstdint>
#include <memory>

namespace narrowgauge {

/// Uninitialised and aligned to 256 bytes; never null. Throws `DeviceError` if memory is exhausted.
[[nodiscard]] std::shared_ptr<void> allocate_host(std::int64_t bytes);

/// What the system could give without swapping.
[[nodiscard]] std::int64_t available_host_bytes();

}  // namespace narrowgauge
