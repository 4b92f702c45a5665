#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <system_error>
#include <vector>

// Changes to files and folders. Each failure is a `CheckpointError` that names the path.
namespace narrowgauge {

/// Never replaces a file, or writes through a link.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  /// Waits for the disk, which may only now show that it is full.
  void close();

 private:
  struct Closer {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  void check(bool success) const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
};

void write_file(const std::filesystem::path& path, std::string_view contents);

/// Throws `PATH: cannot be ACTION: CAUSE` if there is an error.
void check_disk(std::error_code error, const std::filesystem::path& path, std::string_view action);

/// Sorted. Empty if there is no such folder.
[[nodiscard]] std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

void make_folder(const std::filesystem::path& path);
void move_entry(const std::filesystem::path& from, const std::filesystem::path& to);
/// With all that it holds, if it exists. Links are not followed.
void remove_entry(const std::filesystem::path& path);

/// Makes the folder's latest moves outlast a power cut, where the file system can.
void sync_folder(const std::filesystem::path& folder);

}  // namespace narrowgauge
