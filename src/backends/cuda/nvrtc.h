#pragma once

#include <cstddef>
#include <string>

#include "backends/cuda/library_function.h"

// The part of NVRTC's interface that we use. A test compares it with NVIDIA's header.
namespace narrowgauge::cuda {

// NOLINTNEXTLINE(performance-enum-size): NVRTC returns an int.
enum class NvrtcStatus : int { success = 0, not_found = -1 };

using NvrtcProgram = struct OpaqueNvrtcProgram*;

[[nodiscard]] std::string describe(NvrtcStatus status);

struct Nvrtc {
  /// The CUDA release whose compiler we use. The driver must support it too.
  static constexpr int kMajorVersion = 13;

  template <class... Arguments>
  using Call = LibraryFunction<NvrtcStatus(Arguments...)>;
  using Strings = const char* const*;

  void* library = nullptr;

  Call<int*, int*> version{library, "nvrtcVersion"};
  Call<NvrtcProgram*, const char*, const char*, int, Strings, Strings> create{library,
                                                                              "nvrtcCreateProgram"};
  Call<NvrtcProgram*> destroy{library, "nvrtcDestroyProgram"};
  Call<NvrtcProgram, int, Strings> compile{library, "nvrtcCompileProgram"};
  Call<NvrtcProgram, std::size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Call<NvrtcProgram, char*> log{library, "nvrtcGetProgramLog"};
  Call<NvrtcProgram, std::size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Call<NvrtcProgram, char*> cubin{library, "nvrtcGetCUBIN"};
};

/// Opens NVRTC on first use, and never closes it. Throws `DeviceError` if there is none.
[[nodiscard]] const Nvrtc& nvrtc();

}  // namespace narrowgauge::cuda
