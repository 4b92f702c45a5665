#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/module_list.h"

namespace narrowgauge {

/// peft's adapter_config.json. Modules have the names that they had in the model that was trained.
class LoraConfig {
 public:
  /// Throws `CheckpointError` for a setting that would not be honoured.
  explicit LoraConfig(const Json& config);

  /// If not, the config leaves the choice to peft, and the tensors show what it chose.
  [[nodiscard]] bool names_targets() const { return targets_.has_value(); }
  [[nodiscard]] bool targets(const std::string& module) const;

  [[nodiscard]] std::int64_t rank(const std::string& module) const;
  /// What multiplies B A.
  [[nodiscard]] float scale(const std::string& module) const;
  [[nodiscard]] bool uses_dora() const { return uses_dora_; }

  /// Whether a module was trained as a copy, which leaves one that was tied to it as it was.
  [[nodiscard]] bool unties(const std::string& module) const { return untied_.contains(module); }

 private:
  /// A setting, and the values that some modules have in its place.
  struct PerModule {
    PerModule(Json usual, const Json& exceptions);
    [[nodiscard]] Json of(const std::string& module) const;

    Json usual;
    ModuleList patterns;
    std::vector<Json> values;
  };

  [[nodiscard]] bool is_in_a_chosen_layer(const std::string& module) const;

  std::optional<ModuleList> targets_;
  ModuleList excluded_;
  ModuleList untied_;
  /// As they are spelled in a name. Empty means all.
  std::set<std::string> layers_;
  /// What may precede a layer's number. Empty means anything.
  ModuleList layer_lists_;
  PerModule ranks_;
  PerModule alphas_;
  bool uses_rslora_;
  bool uses_dora_;
};

}  // namespace narrowgauge
