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
  /// None for a float checkpoint.
  std::optional<QuantizationSummary> quantization = {};

  // What keeps it from loading, as messages. Each is empty if it does not.
  std::string architecture_obstacle = {};
  std::string weights_obstacle = {};
};

/// Throws for a folder with no config at all, for damaged files, and for a quantization that is
/// refused.
[[nodiscard]] CheckpointDescription describe_checkpoint(const std::filesystem::path& folder);

/// The same without a look at the weights, which may be still to come.
[[nodiscard]] CheckpointDescription describe_configs(const std::filesystem::path& folder);

}  // namespace narrowgauge
