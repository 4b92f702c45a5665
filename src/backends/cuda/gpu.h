#pragma once

#include <mutex>
#include <shared_mutex>
#include <span>
#include <unordered_map>

#include "backends/cuda/compiler.h"
#include "backends/cuda/driver.h"

namespace narrowgauge::cuda {

/// Makes a context current on this thread, and in the end restores the caller's.
class ContextScope {
 public:
  explicit ContextScope(ContextHandle context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

class Gpu;

struct LoadedKernel {
  const Gpu& gpu;
  std::string_view name;
  FunctionHandle function = nullptr;
  int threads = 0;
};

/// One card: its primary context, which PyTorch and the CUDA runtime use too, and the kernels that
/// are loaded into it. Safe to use from several threads.
class Gpu {
 public:
  /// Opens the card on first use. It is never closed, because memory may be given back while
  /// statics are being destroyed. Throws `DeviceError`, with the cause, if it cannot be used.
  [[nodiscard]] static Gpu& at(int index);

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  [[nodiscard]] ContextHandle context() const { return context_; }

  /// Compiles and loads those programs that are not loaded yet.
  void load(std::span<const Program> programs);

  /// Loads the program if need be.
  [[nodiscard]] const LoadedKernel& kernel(const Program& program);

 private:
  struct ProgramHash {
    std::size_t operator()(const Program& program) const;
  };

  explicit Gpu(int device);

  [[nodiscard]] const LoadedKernel* find(const Program& program) const;

  Hardware hardware_;
  Compiler compiler_;
  ContextHandle context_ = nullptr;

  /// Held while compiling, so that nothing is compiled twice; launches do not wait for it.
  std::mutex loading_mutex_;
  mutable std::shared_mutex kernels_mutex_;
  std::unordered_map<Program, LoadedKernel, ProgramHash> kernels_;
};

}  // namespace narrowgauge::cuda
