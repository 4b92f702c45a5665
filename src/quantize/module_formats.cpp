#include "quantize/module_formats.h"

#include <algorithm>

#include "core/check.h"
#include "formats/blocks.h"

namespace narrowgauge {
namespace {

std::vector<Module> list_modules(const ProjectionPlan& projection) {
  std::vector<Module> modules;
  for (const ProductPlan& product : projection.products) {
    for (std::size_t part = 0; part < product.parts.size(); ++part) {
      Module module = {.source = {.name = product.modules[part]}, .stored = product.parts[part]};
      if (product.place) {
        module.source.expert = product.place->expert;
      }
      if (!product.biases.empty()) {
        module.bias = product.biases[part];
      }
      modules.push_back(std::move(module));
    }
  }
  return modules;
}

std::string own_names(const std::vector<Module>& modules) {
  std::vector<std::string> names;
  names.reserve(modules.size());
  for (const Module& module : modules) {
    names.push_back(module.source.name.substr(module.source.name.rfind('.') + 1));
  }
  return comma_separated(names);
}

}  // namespace

ModuleFormats::ModuleFormats(const Recipe& recipe, DType model_type)
    : recipe_(recipe), model_type_(model_type) {
  validate(recipe.scheme);
  validate(recipe.head_scheme);
  for (const SchemeOverride& each : recipe.overrides) {
    validate(each.scheme);
    rules_.push_back({.pattern = NamePattern(each.pattern), .scheme = each.scheme});
  }
}

std::vector<Module> ModuleFormats::modules_of(const ProjectionPlan& projection, Role role,
                                              const Widths& expert_inputs) {
  std::vector<Module> modules = list_modules(projection);
  Scheme scheme = wanted_scheme(modules, role);
  if (role == Role::delicate) {
    scheme.activations.reset();
  }
  for (Module& module : modules) {
    module.format =
        format_of(scheme, expert_inputs.empty() ? Widths{module.stored.spec.k} : expert_inputs);
  }
  return modules;
}

Widths ModuleFormats::shared_inputs(const MlpPlan& expert) {
  const std::vector<Module> up = list_modules(expert.up);
  const std::vector<Module> down = list_modules(expert.down);
  if (wanted_scheme(up, Role::ordinary) != wanted_scheme(down, Role::ordinary)) {
    return {};
  }
  return {up.front().stored.spec.k, down.front().stored.spec.k};
}

void ModuleFormats::require_every_pattern_used() const {
  for (const Rule& rule : rules_) {
    require(rule.is_used, "quantize: the pattern \"", rule.pattern.text(),
            "\" names no linear module of this model");
  }
}

Scheme ModuleFormats::wanted_scheme(const std::vector<Module>& siblings, Role role) {
  Scheme scheme;
  if (role != Role::delicate) {
    scheme = role == Role::head ? recipe_.head_scheme : recipe_.scheme;
  }
  for (Rule& rule : rules_) {
    const bool must_single_out = role != Role::ordinary && rule.scheme.weights;
    const auto named = std::ranges::count_if(siblings, [&](const Module& module) {
      const std::string& name = module.source.name;
      return must_single_out ? rule.pattern.singles_out(name) : rule.pattern.matches(name);
    });
    if (named == 0) {
      continue;
    }
    if (named < std::ssize(siblings)) {
      warnings_.insert(concat("the pattern \"", rule.pattern.text(), "\" applies to all of ",
                              own_names(siblings), ", which engines run as one product"));
    }
    rule.is_used = true;
    scheme = rule.scheme;
  }
  return scheme;
}

ModuleFormat ModuleFormats::format_of(const Scheme& wanted, const Widths& inputs) {
  if (!wanted.weights) {
    return {};
  }
  const StorableScheme storable = storable_scheme(wanted, inputs, model_type_);
  if (storable.warning) {
    warnings_.insert(*storable.warning);
  }
  ModuleFormat format = {.scheme = storable.scheme};
  std::optional<Quantization>& activations = format.scheme.activations;
  // Checkpoints have no way to say that a scale above those of the groups is computed.
  format.has_input_scale = activations && activations->outer_block;
  if (activations && recipe_.static_activations && !format.has_input_scale) {
    require(is_per_row_or_tensor(activations->block), "quantize: ", wanted.name(),
            " computes a scale for each group of activations, so they cannot be static");
    activations->block = kPerTensor;
    format.has_input_scale = true;
  }
  return format;
}

}  // namespace narrowgauge
