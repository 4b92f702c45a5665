#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/weight_share.h"

// For an engine that loads a checkpoint itself. It learns here which tensors each module has, and
// relays them once it has loaded them, perhaps with their channels in another order.
namespace narrowgauge {

struct TensorOutline {
  /// What follows the module's name: ".qweight".
  std::string suffix;
  /// As NumPy and torch spell it.
  std::string_view type;
  Shape shape;
  /// None unless it has entries for several output channels.
  std::optional<int> channel_axis = {};
};

struct ModuleOutline {
  std::string name;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  std::vector<TensorOutline> tensors = {};
  /// They name no module, so that each can be reported once.
  std::vector<std::string> warnings = {};
};

/// Each of a module's tensors by its suffix, dense and on the host, as `u8`.
using RelayedBytes = std::map<std::string, Tensor>;

class RelayedCheckpoint {
 public:
  /// Throws unless the folder has a quantized module.
  explicit RelayedCheckpoint(const std::filesystem::path& folder);

  [[nodiscard]] QuantizationSummary summary() const { return reader().summary(); }
  [[nodiscard]] const std::set<std::string>& quantized_modules() const { return quantized_; }
  /// The others that have a matrix as their weight.
  [[nodiscard]] std::vector<std::string> float_modules() const;

  /// Checks the module as the files hold it. Throws for a stack of experts, and for a module that
  /// needs a tensor of another.
  [[nodiscard]] ModuleOutline outline(const std::string& module, bool weight_only) const;

  /// The result has memory of its own.
  [[nodiscard]] QuantizedWeight read(const std::string& module, const RelayedBytes& tensors,
                                     const WeightShare& share, bool weight_only) const;

 private:
  [[nodiscard]] const Reader& reader() const { return *checkpoint_.reader(); }
  [[nodiscard]] ModuleOutline float_outline(const std::string& module, bool weight_only) const;
  [[nodiscard]] TensorFiles relayed_files(const std::string& module,
                                          const RelayedBytes& tensors) const;

  Checkpoint checkpoint_;
  std::set<std::string> quantized_;
};

}  // namespace narrowgauge
