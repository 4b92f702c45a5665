#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace narrowgauge {

constexpr std::string_view kUsualMixture = "mlp.";
constexpr std::string_view kUpStack = "gate_up_proj";
constexpr std::string_view kDownStack = "down_proj";

/// How a family's published checkpoints name their experts, and lay out their stacks.
struct ExpertNames {
  std::string_view mixture = kUsualMixture;
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
  /// Whether the gate's rows and up's take turns in a stack.
  bool interleaved = false;
  /// Whether float stacks are `[experts, K, N]`.
  bool transposed = false;
};

[[nodiscard]] ExpertNames expert_names(const std::string& model_type);

/// Whether transformers takes the family's experts as a module each, and not only as stacks.
[[nodiscard]] bool is_loaded_by_expert(const std::string& model_type);

[[nodiscard]] bool is_router(const std::string& module);

/// Of a routed expert's module, and of a stack.
[[nodiscard]] bool is_expert(const std::string& module);

/// What holds such a module: "model.layers.0.mlp.experts".
[[nodiscard]] std::string experts_of(const std::string& module);

/// The name of one expert's module or tensor, in parts.
struct ExpertPath {
  /// Up to the expert's number: "model.layers.0.mlp.experts.".
  std::string parent;
  std::int32_t expert = 0;
  std::string module;
  /// Empty for the module itself, or such as ".weight".
  std::string suffix;
};

/// Nothing for any other name, such as a stack's.
[[nodiscard]] std::optional<ExpertPath> expert_path_in(const std::string& name);

}  // namespace narrowgauge
