#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/readers/reader.h"

namespace narrowgauge {

/// What can be said of any folder, whether or not its model can run.
struct CheckpointDescription {
  /// `model_type` in config.json; empty if there is none.
  std::string architecture = {};
  /// None for a float checkpoint, and for a quantization that is not read.
  std::optional<QuantizationSummary> quantization = {};

  // What keeps it from loading, as messages. Each is empty if it does not.
  std::string architecture_obstacle = {};
  std::string quantization_obstacle = {};
  std::string weights_obstacle = {};
};

/// Throws only for a folder with no config at all, and for damaged files.
[[nodiscard]] CheckpointDescription describe_checkpoint(const std::filesystem::path& folder);

}  // namespace narrowgauge
