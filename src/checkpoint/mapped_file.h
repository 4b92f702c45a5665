#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

namespace narrowgauge {

/// A checkpoint's file, mapped read-only.
class MappedFile {
 public:
  /// Throws `CheckpointError` for anything but a readable file, and for a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view contents() const { return {data_, size_}; }

  /// Stops a part of the contents from counting as this process's memory. It stays readable.
  void evict(std::string_view part) const noexcept;

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace narrowgauge
