#pragma once

#include <memory>
#include <optional>

#include "backends/cuda/graph.h"

namespace narrowgauge::cuda {

/// While it lives, its thread's launches both run and join a graph. The driver's own capture would
/// keep the device idle meanwhile, and fail other threads that wait for the device.
class Recording {
 public:
  Recording();
  ~Recording();

  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  // Both do nothing on a thread that is not recording.
  static void note_launch(const LaunchConfig& config, FunctionHandle function, const void* params);
  static void note_other_work();

  /// None if there was other work, or no launch.
  [[nodiscard]] std::optional<Graph> finish() const;

 private:
  void add(const LaunchConfig& config, FunctionHandle function, const void* params);

  std::shared_ptr<OpaqueGraph> graph_;
  GraphNodeHandle last_ = nullptr;
  bool is_complete_ = true;
};

}  // namespace narrowgauge::cuda
