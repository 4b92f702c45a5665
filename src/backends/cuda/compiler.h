#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/cuda/disk_cache.h"
#include "backends/cuda/source.h"

// From source to machine code. Nothing here needs a GPU or its driver.
namespace narrowgauge::cuda {

constexpr int kOldestCapability = 80;
constexpr int kHopperCapability = 90;

struct Binary {
  std::string cubin;
  /// Warnings, and the assembler's report of registers, spills and serialized `wgmma`.
  std::string log;
};

/// Compiles for one kind of GPU, unless the cache has the result. Safe to use from several threads.
class Compiler {
 public:
  /// Throws `DeviceError` if the GPU is too old or NVRTC is missing.
  explicit Compiler(int compute_capability, DiskCache cache = DiskCache::from_environment());

  [[nodiscard]] Binary compile(const Source& source) const;

  /// On all cores.
  [[nodiscard]] std::vector<Binary> compile(std::span<const Program> programs) const;

  /// Everything that the machine code depends on.
  [[nodiscard]] std::string cache_key(const Source& source) const;

 private:
  std::vector<std::string> options_;
  Version version_;
  DiskCache cache_;
};

}  // namespace narrowgauge::cuda
