#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>

#include "narrowgauge/error.h"

namespace narrowgauge::fuzz {

/// The parsers read files, so each input is written to one, in a folder of this process.
class Folder {
 public:
  Folder() { std::filesystem::create_directory(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Without contents, there is no file.
  void write(std::string_view name, std::string_view contents) const {
    // Truncating a file in place would make some file systems flush it to the disk.
    std::filesystem::remove(path_ / name);
    if (!contents.empty()) {
      std::ofstream(path_ / name, std::ios::binary) << contents;
    }
  }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("narrowgauge-fuzz-" + std::to_string(getpid()));
};

inline std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

inline std::string safetensors_file(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(header).append(data);
}

/// The one way to refuse an input is a `CheckpointError` that names its file. Anything else that
/// is thrown escapes, and is a finding.
inline void accept_or_refuse(const Folder& folder, const std::function<void()>& read) {
  try {
    read();
  } catch (const CheckpointError& error) {
    if (!std::string_view(error.what()).starts_with(folder.path().native())) {
      throw;
    }
  }
}

}  // namespace narrowgauge::fuzz
