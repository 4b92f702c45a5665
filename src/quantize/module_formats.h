#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/writers/checkpoint_writer.h"
#include "model/block_plan.h"
#include "model/module_planner.h"
#include "quantize/name_pattern.h"
#include "quantize/recipe.h"

namespace narrowgauge {

/// A linear module of the source, and the format that it is to get.
struct Module {
  SourceModule source;
  StoredWeight stored;
  std::optional<TensorRequest> bias = {};
  ModuleFormat format = {};

  [[nodiscard]] bool is_quantized() const { return format.scheme.weights.has_value(); }
};

/// Decides what each module becomes under a recipe.
class ModuleFormats {
 public:
  enum class Role : std::uint8_t {
    ordinary,
    /// Small, and much depends on it: a router, say. It is always run on unquantized activations.
    delicate,
    head,
  };

  ModuleFormats(const Recipe& recipe, DType model_type);

  /// All get one scheme, since engines that fuse them cannot load anything else. They also take one
  /// size of groups for a routed expert's modules, so those come with the inputs of all of them.
  [[nodiscard]] std::vector<Module> modules_of(const ProjectionPlan& projection,
                                               Role role = Role::ordinary,
                                               const Widths& expert_inputs = {});

  /// Those inputs; none if the expert's modules are to have different schemes anyway.
  [[nodiscard]] Widths shared_inputs(const MlpPlan& expert);

  // These two cover all the modules so far.
  [[nodiscard]] const std::set<std::string>& warnings() const { return warnings_; }
  void require_every_pattern_used() const;

 private:
  struct Rule {
    NamePattern pattern;
    Scheme scheme;
    bool is_used = false;
  };

  [[nodiscard]] Scheme wanted_scheme(const std::vector<Module>& siblings, Role role);
  [[nodiscard]] ModuleFormat format_of(const Scheme& wanted, const Widths& inputs);

  const Recipe& recipe_;
  DType model_type_;
  std::vector<Rule> rules_;
  std::set<std::string> warnings_;
};

}  // namespace narrowgauge
