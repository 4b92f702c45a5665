#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::string_view kLfsSignature = "version https://git-lfs";

void require_success(bool success, const std::filesystem::path& path) {
  if (!success) {
    const std::string cause = std::generic_category().message(errno);
    throw CheckpointError(concat(path.native(), ": cannot be read: ", cause));
  }
}

class OpenFile {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit OpenFile(const std::filesystem::path& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    require_success(descriptor_ >= 0, path);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const OpenFile file(path);
  struct stat status = {};
  require_success(fstat(file.descriptor(), &status) == 0, path);
  require<CheckpointError>(S_ISREG(status.st_mode), path.native(), ": is not a regular file");
  require<CheckpointError>(status.st_size > 0, path.native(), ": is empty");

  size_ = static_cast<std::size_t>(status.st_size);
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  require_success(address != MAP_FAILED, path);
  data_ = static_cast<char*>(address);

  if (contents().starts_with(kLfsSignature)) {
    munmap(data_, size_);
    throw CheckpointError(concat(
        path.native(), ": is a Git LFS pointer, not the file itself; run `git lfs pull` there"));
  }
}

MappedFile::~MappedFile() {
  munmap(data_, size_);
}

void MappedFile::evict(std::string_view part) const noexcept {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const auto offset = static_cast<std::size_t>(part.data() - data_);
  const std::size_t lead = offset % page_bytes;
  madvise(data_ + (offset - lead), lead + part.size(), MADV_DONTNEED);
}

}  // namespace narrowgauge
