#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "backends/cuda/environment.h"

namespace narrowgauge::cuda {

/// Values kept in a folder under keys of any length, for any number of threads and processes.
/// Whatever goes wrong with the folder or an entry, the only effect is a miss.
class DiskCache {
 public:
  /// With an empty path, nothing is kept.
  explicit DiskCache(std::filesystem::path folder);

  /// In `$NARROWGAUGE_CACHE_DIR`, else `$XDG_CACHE_HOME/narrowgauge`, else `~/.cache/narrowgauge`.
  [[nodiscard]] static DiskCache from_environment();

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

  [[nodiscard]] CacheStatus status() const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace narrowgauge::cuda
