#pragma once

#include <functional>
#include <memory>

#include "backends/cuda/driver.h"

namespace narrowgauge::cuda {

/// Work that was recorded once and can be replayed. Its context must be current throughout.
class Graph {
 public:
  /// Records, without running it, what `work` issues on `stream`, which cannot be the default one.
  Graph(const std::function<void()>& work, Stream stream);

  /// Takes a copy of them.
  explicit Graph(GraphHandle nodes);

  void replay(Stream stream) const;

  /// The median over `repeats` replays, after one that warms up.
  [[nodiscard]] double median_seconds(Stream stream, int repeats) const;

 private:
  std::shared_ptr<OpaqueExecutableGraph> executable_;
};

}  // namespace narrowgauge::cuda
