#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/writers/checkpoint_writer.h"
#include "checkpoint/writers/expert_joiner.h"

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
  /// The model's own, as its config gives it.
  DType dtype = DType::bf16;
  /// Whether whoever writes the files can apply a layout's `joiner`.
  bool may_join_experts = false;
  std::vector<WrittenModule> quantized = {};
  /// The linear modules and stacks of experts that stay floats.
  std::vector<std::string> floats = {};
  std::optional<PlannedCache> cache = {};
};

class Layout {
 public:
  virtual ~Layout() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  /// False for a model that the layout is not meant for, whatever its formats.
  [[nodiscard]] virtual bool suits(const OutputContents& /*contents*/) const { return true; }

  // Why it cannot hold them, as a clause: "it has no offsets". Empty if it can.
  [[nodiscard]] virtual std::string refusal(const WrittenModule& module) const = 0;
  [[nodiscard]] virtual std::string refusal(const PlannedCache& cache) const = 0;

  /// For the experts that it keeps in stacks, if there are any.
  [[nodiscard]] virtual std::optional<ExpertJoiner> joiner(
      const OutputContents& /*contents*/) const {
    return std::nullopt;
  }

  // Tensors are named by what follows the name of the module, or of the attention.
  [[nodiscard]] virtual NamedTensors encode(const QuantizedWeight& weight) const = 0;
  [[nodiscard]] virtual NamedTensors encode(const CacheScales& scales) const = 0;

  /// The `quantization_config` of config.json, or null if it has none.
  [[nodiscard]] virtual nlohmann::json settings(const OutputContents& contents) const = 0;

  /// About engines that will not load the result.
  [[nodiscard]] virtual std::vector<std::string> warnings(
      const OutputContents& /*contents*/) const {
    return {};
  }
};

[[nodiscard]] std::unique_ptr<const Layout> mxfp4_layout();
[[nodiscard]] std::unique_ptr<const Layout> fp8_layout();
[[nodiscard]] std::unique_ptr<const Layout> compressed_tensors_layout();
[[nodiscard]] std::unique_ptr<const Layout> qserve_layout();

/// The first of those that suits and holds all. If none does, throws `InvalidArgument` with each
/// one's reason.
[[nodiscard]] std::unique_ptr<const Layout> choose_layout(const OutputContents& contents);

/// Throws `InvalidArgument`, naming the module, if the weight has what no layout holds.
[[nodiscard]] ModuleFormat format_of(const std::string& module, const QuantizedWeight& weight);

/// Whether each block's experts are all quantized or all floats.
[[nodiscard]] bool has_uniform_blocks(const OutputContents& contents);

/// "model.layers.0.mlp.experts", for each block that has experts in floats.
[[nodiscard]] std::set<std::string> float_experts(const OutputContents& contents);

/// A refusal, if groups of that format would leave a short one.
[[nodiscard]] std::string uneven_groups(const Quantization& format, std::int64_t inputs);

}  // namespace narrowgauge
