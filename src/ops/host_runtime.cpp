#include "ops/host_runtime.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/host_memory.h"

namespace narrowgauge {

HostRuntime::HostRuntime(Hardware hardware) : hardware_(std::move(hardware)) {}

std::int64_t HostRuntime::free_bytes() const {
  return available_host_bytes();
}

std::shared_ptr<void> HostRuntime::allocate(std::int64_t bytes) {
  return allocate_host(bytes);
}

void HostRuntime::copy(std::span<const std::byte> source, std::byte* destination,
                       Stream /*stream*/) {
  std::ranges::copy(source, destination);
}

void HostRuntime::fill(std::span<std::byte> memory, std::byte value, Stream /*stream*/) {
  std::ranges::fill(memory, value);
}

double HostRuntime::time(const std::function<void()>& work, Stream /*stream*/, int repeats) {
  require(repeats >= 1, "time: repeats must be at least 1, got ", repeats);
  std::vector<double> seconds(repeats);
  for (double& elapsed : seconds) {
    const auto start = std::chrono::steady_clock::now();
    work();
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

void HostRuntime::read(std::span<const std::byte> memory, const Execution& /*execution*/) {
  // The volatile result keeps the loads from being optimised away.
  [[maybe_unused]] const volatile std::byte parity =
      std::accumulate(memory.begin(), memory.end(), std::byte{0}, std::bit_xor<>());
}

}  // namespace narrowgauge
