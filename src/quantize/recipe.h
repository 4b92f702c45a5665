#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "narrowgauge/scheme.h"

namespace narrowgauge {

enum class Method : std::uint8_t { rtn, gptq, awq, smoothquant };

/// Gives the modules that a pattern names another scheme; see docs/quantizing.md.
struct SchemeOverride {
  std::string pattern;
  Scheme scheme;
};

/// What a model is to become, and how.
struct Recipe {
  Scheme scheme = {};
  Scheme head_scheme = {};
  /// The last that names a module decides. An empty scheme leaves it as floats.
  std::vector<SchemeOverride> overrides = {};

  Method method = Method::rtn;
  /// Whether scales come from a search, rather than from each block's full range.
  bool clip = true;
  /// Of GPTQ.
  bool act_order = true;
  /// Of SmoothQuant.
  float smoothing_strength = 0.5F;

  /// One calibrated scale for each module's input, in place of computed ones.
  bool static_activations = false;
  /// Calibrates scales for a KV cache of these codes.
  std::optional<DType> cache_codes = {};

  /// Whether it moves magnitude between neighbouring tensors.
  [[nodiscard]] bool smooths() const {
    return method == Method::awq || method == Method::smoothquant;
  }
};

}  // namespace narrowgauge
