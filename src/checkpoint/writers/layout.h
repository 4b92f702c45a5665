#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/writers/checkpoint_writer.h"

// The mirror of a `Reader`: how one producer lays out tensors, and declares them.
namespace narrowgauge {

/// A linear module, under its name in the output.
struct WrittenModule {
  std::string name;
  /// `[N, K]`.
  Shape shape;
  ModuleFormat format = {};
};

struct OutputContents {
  std::string model_type;
  std::vector<WrittenModule> quantized = {};
  /// The linear modules and stacks of experts that stay floats.
  std::vector<std::string> floats = {};
  std::optional<PlannedCache> cache = {};
};

class Layout {
 public:
  virtual ~Layout() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  // Why it cannot hold them, as a clause: "it has no offsets". Empty if it can.
  [[nodiscard]] virtual std::string refusal(const WrittenModule& module) const = 0;
  [[nodiscard]] virtual std::string refusal(const PlannedCache& cache) const = 0;

  // Tensors are named by what follows the name of the module, or of the attention.
  [[nodiscard]] virtual NamedTensors encode(const QuantizedWeight& weight) const = 0;
  [[nodiscard]] virtual NamedTensors encode(const CacheScales& scales) const = 0;

  /// The `quantization_config` of config.json, or null if it has none.
  [[nodiscard]] virtual nlohmann::json settings(const OutputContents& contents) const = 0;

  /// About engines that will not load the result.
  [[nodiscard]] virtual std::vector<std::string> warnings(const OutputContents& contents) const = 0;
};

[[nodiscard]] std::unique_ptr<const Layout> compressed_tensors_layout();
[[nodiscard]] std::unique_ptr<const Layout> qserve_layout();

/// The first of those that holds all. If none does, throws `InvalidArgument` with each one's
/// reason.
[[nodiscard]] std::unique_ptr<const Layout> choose_layout(const OutputContents& contents);

/// Throws `InvalidArgument`, naming the module, if the weight has what no layout holds.
[[nodiscard]] ModuleFormat format_of(const std::string& module, const QuantizedWeight& weight);

/// A refusal, if groups of that format would leave a short one.
[[nodiscard]] std::string uneven_groups(const Quantization& format, std::int64_t inputs);

}  // namespace narrowgauge
