#include "backends/cuda/nvrtc.h"

#include <link.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "backends/cuda/environment.h"

namespace narrowgauge::cuda {
namespace {

namespace fs = std::filesystem;

struct NamedFolder {
  std::mutex mutex;
  fs::path path;
};

NamedFolder& named_folder() {
  static NamedFolder folder;
  return folder;
}

/// In order of preference. The empty path stands for the loader's own search.
std::vector<fs::path> search_folders() {
  const std::scoped_lock lock(named_folder().mutex);
  std::vector<fs::path> folders = {named_folder().path, {}};
  const char* const cuda_home = std::getenv("CUDA_HOME");
  const fs::path toolkit = cuda_home != nullptr ? cuda_home : "/usr/local/cuda";
  folders.push_back(toolkit / "lib64");
  folders.push_back(toolkit / "lib");
  return folders;
}

void* find_library() {
  const std::string name = concat("libnvrtc.so.", Nvrtc::kMajorVersion);
  if (void* const loaded = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
    return loaded;
  }
  for (const fs::path& folder : search_folders()) {
    if (void* const library = dlopen((folder / name).c_str(), RTLD_NOW | RTLD_LOCAL)) {
      return library;
    }
  }
  throw DeviceError(concat("cuda: NVRTC, which compiles the kernels, was not found (", name,
                           "); run `pip install 'nvidia-cuda-nvrtc==", Nvrtc::kMajorVersion,
                           ".*'`, or install the CUDA toolkit and set CUDA_HOME to its folder"));
}

fs::path path_of(const Nvrtc& compiler) {
  const link_map* map = nullptr;
  require<DeviceError>(dlinfo(compiler.library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0,
                       "cuda: the loader cannot say where NVRTC lies");
  return map->l_name;
}

Version version_of(const Nvrtc& compiler) {
  Version version;
  compiler.version(&version.major, &version.minor);
  return version;
}

Nvrtc open_nvrtc() {
  const Nvrtc compiler = {.library = find_library()};
  // NVRTC opens its companion by bare name, which misses a folder outside the loader's path unless
  // the companion is loaded already. If it lies elsewhere, that search is left to find it.
  const std::string builtins = "libnvrtc-builtins.so." + version_of(compiler).name();
  dlopen(path_of(compiler).replace_filename(builtins).c_str(), RTLD_NOW | RTLD_LOCAL);
  return compiler;
}

}  // namespace

const Nvrtc& nvrtc() {
  static const Nvrtc kNvrtc = open_nvrtc();
  return kNvrtc;
}

std::string describe(NvrtcStatus status) {
  return concat("NVRTC error ", static_cast<int>(status));
}

void set_nvrtc_folder(const fs::path& folder) {
  const std::scoped_lock lock(named_folder().mutex);
  named_folder().path = folder;
}

Version nvrtc_version() {
  return version_of(nvrtc());
}

fs::path nvrtc_path() {
  return path_of(nvrtc());
}

}  // namespace narrowgauge::cuda
