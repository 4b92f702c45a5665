#include "checkpoint/writers/disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/check.h"

namespace narrowgauge {

namespace fs = std::filesystem;

NewFile::NewFile(fs::path path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wbxe")) {
  check(file_ != nullptr);
}

void NewFile::write(std::span<const std::byte> bytes) {
  check(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void NewFile::close() {
  check(std::fflush(file_.get()) == 0);
  check(::fsync(::fileno(file_.get())) == 0 || errno == EINVAL);
  check(std::fclose(file_.release()) == 0);
}

void NewFile::check(bool success) const {
  if (!success) {
    const std::string cause = std::generic_category().message(errno);
    throw CheckpointError(concat(path_.native(), ": cannot be written: ", cause));
  }
}

void write_file(const fs::path& path, std::string_view contents) {
  NewFile file(path);
  file.write(contents);
  file.close();
}

void check_disk(std::error_code error, const fs::path& path, std::string_view action) {
  if (error) {
    throw CheckpointError(concat(path.native(), ": cannot be ", action, ": ", error.message()));
  }
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    return entries;
  }
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  check_disk(error, folder, "listed");
  std::ranges::sort(entries);
  return entries;
}

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  check_disk(error, path, "created");
}

void move_entry(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  check_disk(error, from, "moved to " + to.native());
}

void remove_entry(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  check_disk(error, path, "removed");
}

void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor >= 0) {
    ::fsync(descriptor);
    ::close(descriptor);
  }
}

}  // namespace narrowgauge
