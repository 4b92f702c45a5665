#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/expert_names.h"
#include "checkpoint/writers/safetensors_writer.h"

namespace narrowgauge {

/// Joins experts that are a module each into their family's stacks.
class ExpertJoiner {
 public:
  /// It leaves alone every block that has one of the modules in `apart`.
  explicit ExpertJoiner(const std::string& model_type, const std::vector<std::string>& apart = {});

  /// The stack that a module becomes part of, or else the module.
  [[nodiscard]] std::string name_of(const std::string& module) const;

  /// A block's experts stay as they are if some are missing, or differ in type or shape. A stack is
  /// produced one expert at a time.
  [[nodiscard]] std::vector<OutgoingTensor> join(std::vector<OutgoingTensor> tensors) const;

 private:
  [[nodiscard]] std::optional<ExpertPath> joined_path(const std::string& name) const;

  ExpertNames names_;
  std::set<std::string> parents_apart_;
};

}  // namespace narrowgauge
