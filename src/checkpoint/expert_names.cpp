#include "checkpoint/expert_names.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace narrowgauge {
namespace {

constexpr std::string_view kAboveExperts = ".experts.";

}  // namespace

ExpertNames expert_names(const std::string& model_type) {
  if (model_type == "mixtral") {
    return {.mixture = "block_sparse_moe.", .gate = "w1", .up = "w3", .down = "w2"};
  }
  if (model_type == "gpt_oss") {
    return {.interleaved = true, .transposed = true};
  }
  return {};
}

bool is_loaded_by_expert(const std::string& model_type) {
  return model_type != "gpt_oss";
}

bool is_router(const std::string& module) {
  constexpr auto kRouters = std::to_array({".mlp.gate", ".block_sparse_moe.gate", ".mlp.router"});
  return std::ranges::any_of(kRouters, [&](const char* end) { return module.ends_with(end); });
}

bool is_expert(const std::string& module) {
  return module.find(kAboveExperts) != std::string::npos;
}

std::string experts_of(const std::string& module) {
  return module.substr(0, module.find(kAboveExperts) + kAboveExperts.size() - 1);
}

std::optional<ExpertPath> expert_path_in(const std::string& name) {
  if (!is_expert(name)) {
    return std::nullopt;
  }
  const std::size_t start = name.find(kAboveExperts) + kAboveExperts.size();
  const char* const end = name.data() + name.size();
  std::int32_t expert = -1;
  const std::string_view rest(std::from_chars(name.data() + start, end, expert).ptr, end);
  if (expert < 0 || !rest.starts_with('.')) {
    return std::nullopt;
  }
  const std::size_t suffix = std::min(rest.find('.', 1), rest.size());
  return ExpertPath{.parent = name.substr(0, start),
                    .expert = expert,
                    .module = std::string(rest.substr(1, suffix - 1)),
                    .suffix = std::string(rest.substr(suffix))};
}

}  // namespace narrowgauge
