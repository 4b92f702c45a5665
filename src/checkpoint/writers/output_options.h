#pragma once

#include <filesystem>

namespace narrowgauge {

struct OutputOptions {
  std::filesystem::path folder;
  /// Replaces an existing output once the new one is complete, and discards an interrupted run.
  bool force = false;
  /// Continues an interrupted run, if there is one.
  bool resume = false;
};

}  // namespace narrowgauge
