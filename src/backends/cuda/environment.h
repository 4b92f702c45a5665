#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// What the CUDA back end finds on this machine. A function that needs a missing library throws
// `DeviceError`, with the cause and the remedy.
namespace narrowgauge::cuda {

struct Version {
  int major = 0;
  int minor = 0;

  /// "13.0"
  [[nodiscard]] std::string name() const;
};

/// The newest CUDA release that the driver supports.
[[nodiscard]] Version driver_version();

/// Zero if the driver sees no GPU.
[[nodiscard]] int device_count();

/// Names a folder that may hold NVRTC, such as that of its Python wheel. A copy that the process
/// has already loaded comes before it; the loader's path and the toolkit come after.
void set_nvrtc_folder(const std::filesystem::path& folder);

[[nodiscard]] Version nvrtc_version();
[[nodiscard]] std::filesystem::path nvrtc_path();

struct CacheStatus {
  /// Empty if the environment names none, and then nothing is kept.
  std::filesystem::path folder;
  std::int64_t entries = 0;
  std::int64_t bytes = 0;
  /// Whether new entries can be stored, creating the folder if need be.
  bool writable = false;
};

/// The disk cache of compiled kernels. Changes nothing on disk.
[[nodiscard]] CacheStatus cache_status();

}  // namespace narrowgauge::cuda
