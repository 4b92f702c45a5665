#include "backends/cuda/disk_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <functional>
#include <random>
#include <utility>

#include "core/check.h"

// An entry is one line with a checksum, then the value.
namespace narrowgauge::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".kernel";

std::string digest(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>{}(bytes));
}

/// It covers the key too, so that two keys with one file name never get each other's value.
std::string checksum(std::string_view key, std::string_view value) {
  return digest(concat(key, value));
}

fs::path path_in_variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool can_create_files_in(const fs::path& folder) {
  std::error_code error;
  fs::path existing = fs::absolute(folder, error);
  while (existing.has_relative_path() && !fs::exists(existing, error)) {
    existing = existing.parent_path();
  }
  return fs::is_directory(existing, error) && access(existing.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

DiskCache::DiskCache(fs::path folder) : folder_(std::move(folder)) {}

DiskCache DiskCache::from_environment() {
  if (const fs::path folder = path_in_variable("NARROWGAUGE_CACHE_DIR"); !folder.empty()) {
    return DiskCache(folder);
  }
  if (const fs::path caches = path_in_variable("XDG_CACHE_HOME"); !caches.empty()) {
    return DiskCache(caches / "narrowgauge");
  }
  const fs::path home = path_in_variable("HOME");
  return DiskCache(home.empty() ? home : home / ".cache" / "narrowgauge");
}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / concat(digest(key), kExtension);
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) {
    return std::nullopt;
  }
  std::ifstream file(path_of(key), std::ios::binary);
  std::string stored_checksum;
  if (!std::getline(file, stored_checksum)) {
    return std::nullopt;
  }
  std::string value = concat(file.rdbuf());
  if (stored_checksum != checksum(key, value)) {
    return std::nullopt;
  }
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) {
    return;
  }
  std::error_code error;
  fs::create_directories(folder_, error);

  // Containers that share a folder repeat process ids, so the draft's name is random.
  const fs::path entry = path_of(key);
  const fs::path draft = concat(entry.string(), ".", std::random_device{}(), ".draft");
  std::ofstream file(draft, std::ios::binary);
  file << checksum(key, value) << '\n' << value;
  file.close();
  if (file) {
    fs::rename(draft, entry, error);
  }
  fs::remove(draft, error);
}

CacheStatus DiskCache::status() const {
  CacheStatus status = {.folder = folder_, .writable = can_create_files_in(folder_)};
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, error)) {
    const std::uintmax_t bytes = entry.file_size(error);
    if (!error && entry.path().extension() == kExtension) {
      status.entries += 1;
      status.bytes += static_cast<std::int64_t>(bytes);
    }
  }
  return status;
}

}  // namespace narrowgauge::cuda
