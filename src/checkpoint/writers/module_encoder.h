#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/writers/checkpoint_writer.h"

namespace narrowgauge {

class Layout;

/// Lays out weights that are already quantized as `CheckpointWriter` would, for a caller that
/// writes the files itself.
class ModuleEncoder {
 public:
  using NamedWeights = std::vector<std::pair<std::string, QuantizedWeight>>;

  /// A module that engines know by two names may be listed under both. `floats` are the linear
  /// modules that are not quantized. Throws `InvalidArgument` if no layout holds all the others.
  ModuleEncoder(const std::string& model_type, DType dtype, const NamedWeights& quantized,
                const std::vector<std::string>& floats);

  /// The `quantization_config` of config.json as text, which may be "null".
  [[nodiscard]] const std::string& settings() const { return settings_; }
  /// About engines that will not load the result.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  /// Of one of the quantized modules, by what follows its name.
  [[nodiscard]] NamedTensors encode(const QuantizedWeight& weight) const;

 private:
  std::shared_ptr<const Layout> layout_;
  std::string settings_;
  std::vector<std::string> warnings_;
};

}  // namespace narrowgauge
