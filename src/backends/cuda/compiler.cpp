#include "backends/cuda/compiler.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "backends/cuda/nvrtc.h"

namespace narrowgauge::cuda {
namespace {

std::vector<std::string> options_for(int capability) {
  require<DeviceError>(capability >= kOldestCapability,
                       "cuda: the kernels need compute capability 8.0 (Ampere) or later, got ",
                       capability / 10, ".", capability % 10);
  return {
      // The suffix unlocks `wgmma`.
      concat("--gpu-architecture=sm_", capability, capability == kHopperCapability ? "a" : ""),
      "--std=c++20",
      // Headers shared with the host have no `__device__` on their functions.
      "--device-as-default-execution-space",
      "--ptxas-options=--verbose",
      // NVRTC's own cache would start the driver, and skip the assembler's report.
      "--no-cache",
  };
}

struct DestroyProgram {
  void operator()(NvrtcProgram program) const { nvrtc().destroy.unchecked(&program); }
};

std::unique_ptr<OpaqueNvrtcProgram, DestroyProgram> create_program(const Source& source) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const SourceFile& header : source.headers) {
    names.push_back(header.name.data());
    texts.push_back(header.text.data());
  }
  NvrtcProgram program = nullptr;
  nvrtc().create(&program, source.text.c_str(), (source.entry + ".cu").c_str(),
                 static_cast<int>(names.size()), texts.data(), names.data());
  return {program, DestroyProgram{}};
}

std::string log_of(NvrtcProgram program) {
  std::size_t size_with_null = 0;
  nvrtc().log_size(program, &size_with_null);
  std::string log(size_with_null, '\0');
  nvrtc().log(program, log.data());
  std::erase(log, '\0');
  return log;
}

std::string cubin_of(NvrtcProgram program) {
  std::size_t size = 0;
  nvrtc().cubin_size(program, &size);
  std::string cubin(size, '\0');
  nvrtc().cubin(program, cubin.data());
  return cubin;
}

Binary run_nvrtc(const Source& source, const std::vector<std::string>& options) {
  const auto program = create_program(source);
  std::vector<const char*> arguments(options.size());
  std::ranges::transform(options, arguments.begin(), &std::string::c_str);
  const NvrtcStatus status = nvrtc().compile.unchecked(
      program.get(), static_cast<int>(arguments.size()), arguments.data());
  std::string log = log_of(program.get());
  require<DeviceError>(status == NvrtcStatus::success, "cuda: the kernel ", source.entry,
                       " does not compile:\n", log, "\n", source.text);
  return {.cubin = cubin_of(program.get()), .log = std::move(log)};
}

}  // namespace

Compiler::Compiler(int compute_capability, DiskCache cache)
    : options_(options_for(compute_capability)),
      version_(nvrtc_version()),
      cache_(std::move(cache)) {}

std::string Compiler::cache_key(const Source& source) const {
  std::string key = concat("NVRTC ", version_.name(), '\0', source.text, '\0');
  for (const std::string& option : options_) {
    key += concat(option, '\0');
  }
  for (const SourceFile& header : source.headers) {
    key += concat(header.name, '\0', header.text, '\0');
  }
  return key;
}

Binary Compiler::compile(const Source& source) const {
  const std::string key = cache_key(source);
  if (const std::optional<std::string> entry = cache_.find(key)) {
    const std::size_t log_end = entry->find('\0');
    return {.cubin = entry->substr(log_end + 1), .log = entry->substr(0, log_end)};
  }
  Binary binary = run_nvrtc(source, options_);
  cache_.store(key, concat(binary.log, '\0', binary.cubin));
  return binary;
}

std::vector<Binary> Compiler::compile(std::span<const Program> programs) const {
  std::vector<Binary> binaries(programs.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < programs.size(); index = next++) {
      binaries[index] = compile(source_of(programs[index]));
    }
  };

  // Not OpenMP, whose thread count users lower for reasons that have nothing to do with compiling.
  const auto threads = std::min<std::size_t>(programs.size(), std::thread::hardware_concurrency());
  std::vector<std::future<void>> others;
  for (std::size_t thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& other : others) {
    other.get();
  }
  return binaries;
}

}  // namespace narrowgauge::cuda
