#include "checkpoint/lora_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string_view>
#include <utility>

#include "checkpoint/readers/producers.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr Json::Range kRanks = {1, 1 << 20};
constexpr Json::Range kLayers = {INT32_MIN, INT32_MAX};

// peft's defaults.
constexpr std::int64_t kRank = 8;
constexpr float kAlpha = 8;

constexpr auto kHonoured = std::to_array<std::string_view>(
    {"peft_type", "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform",
     "layers_pattern", "modules_to_save", "ensure_weight_tying", "r", "rank_pattern", "lora_alpha",
     "alpha_pattern", "use_rslora", "use_dora"});

/// These describe the training, or what the tensors and the model show anyway.
constexpr auto kWithoutEffect = std::to_array<std::string_view>({"auto_mapping",
                                                                 "base_model_name_or_path",
                                                                 "revision",
                                                                 "peft_version",
                                                                 "task_type",
                                                                 "inference_mode",
                                                                 "runtime_config",
                                                                 "lora_dropout",
                                                                 "bias",
                                                                 "fan_in_fan_out",
                                                                 "merge_weights",
                                                                 "modules_to_tie",
                                                                 "target_modules_to_tie",
                                                                 "megatron_core",
                                                                 "qalora_group_size",
                                                                 "loftq_config",
                                                                 "eva_config",
                                                                 "corda_config",
                                                                 "astra_config",
                                                                 "lora_ga_config"});

/// PiSSA, OLoRA, LoftQ and the like also change the base weights, and do not save them.
constexpr auto kPlainInitialisations =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

const Json& checked(const Json& config) {
  const Json type = config["peft_type"];
  type.expect(type.text() == "LORA", "be LORA");
  const Json start = config["init_lora_weights"];
  start.expect(!start.is_text() || is_among(kPlainInitialisations, lower_case(start.text())),
               "be one that leaves the base weights alone; save the adapter with peft's "
               "path_initial_model_for_weight_conversion, or merge it");
  for (const std::string& key : config.keys()) {
    config[key].expect(
        is_among(kHonoured, key) || is_among(kWithoutEffect, key) || !config[key].is_set(),
        "be unset, as only plain LoRA and DoRA are applied");
  }
  return config;
}

/// None, one, or a list of them.
std::vector<Json> each_of(const Json& values) {
  if (values.is_list()) {
    return values.items(ModuleList::kMaxEntries);
  }
  return values.present() ? std::vector{values} : std::vector<Json>();
}

/// One pattern for whole names, or a list of their endings.
ModuleList read_modules(const Json& modules) {
  if (!modules.is_text()) {
    return {modules, NameSyntax::ending};
  }
  ModuleList list(modules);
  list.add(concat("(?:", modules.text(), ")$"), NameSyntax::regex);
  return list;
}

std::optional<ModuleList> read_targets(const Json& targets) {
  if (!targets.present() || (targets.is_text() && lower_case(targets.text()) == "all-linear")) {
    return std::nullopt;
  }
  return read_modules(targets);
}

/// Matches the last parts of a name.
void add_ending_pattern(ModuleList& list, std::string_view pattern) {
  list.add(concat(R"((.*\.)?()", pattern, ")$"), NameSyntax::regex);
}

}  // namespace

LoraConfig::PerModule::PerModule(Json usual_value, const Json& exceptions)
    : usual(std::move(usual_value)), patterns(exceptions) {
  if (exceptions.present()) {
    for (const std::string& key : exceptions.keys()) {
      add_ending_pattern(patterns, key);
      values.push_back(exceptions[key].or_else(usual));
    }
  }
}

Json LoraConfig::PerModule::of(const std::string& module) const {
  const std::optional<std::size_t> exception = patterns.find(module);
  return exception ? values[*exception] : usual;
}

LoraConfig::LoraConfig(const Json& config)
    : targets_(read_targets(checked(config)["target_modules"])),
      excluded_(read_modules(config["exclude_modules"])),
      untied_(config["modules_to_save"]),
      layer_lists_(config["layers_pattern"]),
      ranks_(config["r"], config["rank_pattern"]),
      alphas_(config["lora_alpha"], config["alpha_pattern"]),
      uses_rslora_(config["use_rslora"].boolean(false)),
      uses_dora_(config["use_dora"].boolean(false)) {
  const bool keeps_ties = config["ensure_weight_tying"].boolean(false);
  for (const Json& saved : each_of(config["modules_to_save"])) {
    add_ending_pattern(excluded_, concat('(', saved.text(), R"()(\..*)?)"));
    if (!keeps_ties) {
      add_ending_pattern(untied_, concat(".*", saved.text()));
    }
  }
  // peft lets a pattern for whole names choose the layers itself.
  if (!config["target_modules"].is_text()) {
    for (const Json& layer : each_of(config["layers_to_transform"])) {
      layers_.insert(std::to_string(layer.integer(kLayers)));
    }
  }
  for (const Json& pattern : each_of(config["layers_pattern"])) {
    if (pattern.is_set()) {
      add_ending_pattern(layer_lists_, pattern.text());
    }
  }
}

bool LoraConfig::targets(const std::string& module) const {
  if (excluded_.contains(module) || (targets_ && !targets_->contains(module))) {
    return false;
  }
  const bool is_named_in_full = targets_ && std::ranges::count(targets_->entries(), module) > 0;
  return layers_.empty() || is_named_in_full || is_in_a_chosen_layer(module);
}

bool LoraConfig::is_in_a_chosen_layer(const std::string& module) const {
  return std::ranges::any_of(layers_, [&](const std::string& layer) {
    const std::size_t place = module.find(concat('.', layer, '.'));
    return place != std::string::npos &&
           (layer_lists_.entries().empty() || layer_lists_.contains(module.substr(0, place)));
  });
}

std::int64_t LoraConfig::rank(const std::string& module) const {
  return ranks_.of(module).integer(kRanks, kRank);
}

float LoraConfig::scale(const std::string& module) const {
  const auto ranks = static_cast<double>(rank(module));
  const double alpha = alphas_.of(module).positive_number(kAlpha);
  return static_cast<float>(alpha / (uses_rslora_ ? std::sqrt(ranks) : ranks));
}

}  // namespace narrowgauge
