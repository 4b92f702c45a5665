#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "checkpoint/json.h"
#include "core/check.h"
#include "ops/attention.h"
#include "ops/matmul.h"

// What all families need in order to read config.json.
namespace narrowgauge::families {

inline constexpr Json::Range kLayers = {1, 1024};
inline constexpr Json::Range kHeads = {1, 1024};
inline constexpr Json::Range kHeadSize = {1, Heads::kMaxSize};
inline constexpr Json::Range kFeatures = {1, 1 << 20};
inline constexpr Json::Range kVocabulary = {1, 1 << 24};
/// The rotation needs positions to be exact in fp32.
inline constexpr Json::Range kPositions = {1, 1 << 24};

template <class Value>
struct Named {
  std::string_view name;
  Value value;
};

/// The row of `table` that `choice` names.
template <class Value, std::size_t kRows>
const Named<Value>& look_up(const std::array<Named<Value>, kRows>& table, const Json& choice,
                            std::optional<std::string_view> fallback = {}) {
  const auto* found = std::ranges::find(table, choice.text(fallback), &Named<Value>::name);
  if (found == table.end()) {
    std::array<std::string_view, kRows> names;
    std::ranges::transform(table, names.begin(), &Named<Value>::name);
    choice.reject(concat("be one of those supported (", comma_separated(names), ')'));
  }
  return *found;
}

/// For the few settings that are off when they are null, but take a default when they are absent.
[[nodiscard]] inline bool is_null(const Json& config, std::string_view key) {
  return !config[key].present() && std::ranges::count(config.keys(), key) > 0;
}

inline void expect_absent(const Json& setting) {
  setting.expect(!setting.present(), "be absent or null, as it is not supported for this model");
}

inline void expect_false(const Json& setting) {
  setting.expect(!setting.boolean(false), "be false, as it is not supported for this model");
}

inline void expect_true(const Json& setting) {
  setting.expect(setting.boolean(true), "be true, as nothing else is supported for this model");
}

inline void expect_no_biases(const Json& config) {
  expect_false(config["attention_bias"]);
  expect_false(config["mlp_bias"]);
}

[[nodiscard]] inline Activation read_activation(const Json& name, std::string_view fallback) {
  static constexpr auto kActivations = std::to_array<Named<Activation>>({
      {"silu", Activation::silu},
      {"swish", Activation::silu},
      {"gelu", Activation::gelu},
      {"gelu_new", Activation::gelu_tanh},
      {"gelu_fast", Activation::gelu_tanh},
      {"gelu_pytorch_tanh", Activation::gelu_tanh},
      {"relu", Activation::relu},
  });
  return look_up(kActivations, name, fallback).value;
}

/// The head size at which the heads share out the hidden features, which `key` gave.
[[nodiscard]] inline std::int64_t implied_head_size(const Json& key, std::int64_t features,
                                                    std::int64_t heads) {
  key.expect(features % heads == 0 && features / heads <= Heads::kMaxSize,
             concat("divide into ", heads, " heads of at most ", Heads::kMaxSize));
  return features / heads;
}

[[nodiscard]] inline float inverse_root(double value) {
  return static_cast<float>(1 / std::sqrt(value));
}

}  // namespace narrowgauge::families
