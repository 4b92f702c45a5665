#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace narrowgauge {

/// Where memory lives and work runs. `reference` is the host, with the plain loops that define
/// every operation.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, reference };

  Kind kind = Kind::cpu;
  int index = 0;

  [[nodiscard]] static constexpr Device cpu() { return {Kind::cpu, 0}; }
  [[nodiscard]] static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  [[nodiscard]] static constexpr Device reference() { return {Kind::reference, 0}; }

  /// Parses "cpu", "cuda", "cuda:N" or "reference".
  [[nodiscard]] static Device named(std::string_view name);

  [[nodiscard]] std::string name() const;
  [[nodiscard]] constexpr bool is_host() const { return kind != Kind::cuda; }

  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`. Host devices have none.
using Stream = void*;

/// What kernel choice knows about a device. A plain value, so it can describe an absent one.
struct Hardware {
  Device::Kind kind = Device::Kind::cpu;
  /// For people: "NVIDIA H100 80GB HBM3". On a CPU, the instruction set in use: "avx2".
  std::string name;
  /// A GPU's multiprocessors, or the threads that a CPU kernel may use.
  int processors = 1;
  /// Major times ten plus minor: 90 for Hopper.
  int compute_capability = 0;
  /// The most shared memory that one thread block may have.
  int shared_memory_bytes = 0;

  /// Throws `DeviceError`, with the cause, if the device cannot be used.
  [[nodiscard]] static Hardware of(Device device);

  /// A well-known card: "h100", "a100", "l40s" or "rtx5090".
  [[nodiscard]] static Hardware named(std::string_view name);
};

}  // namespace narrowgauge
