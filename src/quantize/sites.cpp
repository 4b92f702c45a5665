#include "quantize/sites.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

using Role = ModuleFormats::Role;

void append(std::vector<Module>& modules, const std::vector<Module>& more) {
  modules.insert(modules.end(), more.begin(), more.end());
}

Site site_of(std::optional<Tap> tap, const ProjectionPlan& projection, ModuleFormats& formats,
             Role role = Role::ordinary, const Widths& expert_inputs = {}) {
  return {.tap = tap,
          .readers = formats.modules_of(projection, role, expert_inputs),
          .norm = projection.norm};
}

/// The values of each key/value head are the last rows of a run of `stride`, and those runs end the
/// module: it may hold queries and keys before them, or each head's key beside its value.
Producer value_rows(const Module& module, const Heads& heads, std::int64_t stride) {
  Producer producer = {.module = module, .rows = {}};
  const std::int64_t first = module.stored.spec.n - heads.key_value * stride;
  for (std::int64_t head = 0; head < heads.query; ++head) {
    const std::int64_t end = first + (head / (heads.query / heads.key_value) + 1) * stride;
    for (std::int64_t row = end - heads.value_size(); row < end; ++row) {
      producer.rows.push_back(row);
    }
  }
  return producer;
}

/// The half that is not activated. Without a gate there is none, and a clamped gate clamps it too.
std::optional<Producer> linear_rows(const Module& up, const Epilogue& epilogue, std::int64_t size) {
  if (!epilogue.gated || epilogue.clamped_gate) {
    return std::nullopt;
  }
  const std::int64_t rows = up.stored.spec.n;
  return Producer{.module = up, .rows = index_range(rows - size, size, rows)};
}

}  // namespace

bool Site::has_quantized_readers() const {
  return std::ranges::any_of(readers, &Module::is_quantized);
}

bool Site::needs_input_scales() const {
  return std::ranges::any_of(readers, &ModuleFormat::has_input_scale, &Module::format);
}

Sites attention_sites(const AttentionPlan& plan, ModuleFormats& formats) {
  const Heads& heads = plan.spec.heads;
  Site inner = site_of(Tap::inner, plan.output, formats);
  Site input = site_of(Tap::input, plan.input, formats);
  if (!plan.latent) {
    inner.producer = value_rows(input.readers.back(), heads, heads.size);
    return {inner, input};
  }

  // It is absorbed into the queries and the results, so no product reads its input.
  const Site expansion = site_of(std::nullopt, plan.latent->expansion, formats, Role::delicate);
  const Module& expander = expansion.readers.front();
  inner.producer = value_rows(expander, heads, expander.stored.spec.n / heads.key_value);
  const Site query = site_of(Tap::latent_query, plan.latent->query, formats);
  if (plan.latent->spec.query_rank) {
    return {inner, expansion, query, input};
  }
  append(input.readers, query.readers);
  return {inner, expansion, input};
}

Sites mlp_sites(const MlpPlan& plan, ModuleFormats& formats, const Widths& expert_inputs) {
  Site inner = site_of(Tap::inner, plan.down, formats, Role::ordinary, expert_inputs);
  const Site input = site_of(Tap::input, plan.up, formats, Role::ordinary, expert_inputs);
  inner.producer = linear_rows(input.readers.back(), plan.up.epilogue, inner.columns());
  return {inner, input};
}

MixtureSites mixture_sites(const MixturePlan& plan, ModuleFormats& formats) {
  Site input = site_of(Tap::input, plan.router, formats, Role::delicate);
  if (plan.shared_gate) {
    append(input.readers, formats.modules_of(*plan.shared_gate, Role::delicate));
  }
  MixtureSites sites = {.routers = input.readers, .input = input, .experts = {}};
  for (const MlpPlan& expert : plan.experts) {
    sites.experts.push_back(mlp_sites(expert, formats, formats.shared_inputs(expert)));
    if (plan.interleaved) {
      // Its linear rows are not a half.
      sites.experts.back().front().producer.reset();
    }
  }
  if (plan.shared) {
    sites.experts.push_back(mlp_sites(*plan.shared, formats));
  }
  for (const Sites& expert : sites.experts) {
    append(sites.input.readers, expert.back().readers);
  }
  return sites;
}

Site head_site(const DecoderPlan& plan, const WeightSource& source, ModuleFormats& formats) {
  const ModuleNames& names = plan.config.names;
  // A tied head may have been planned under the embedding's name.
  ProjectionPlan head = plan.head;
  head.products.front().modules = {concat(find_root(names, source).head, names.head)};
  return site_of(Tap::input, head, formats, Role::head);
}

std::vector<Module> block_modules(const BlockPlan& plan, ModuleFormats& formats) {
  std::vector<Module> modules;
  const auto add_readers = [&](const Sites& sites) {
    for (const Site& site : sites) {
      append(modules, site.readers);
    }
  };
  add_readers(attention_sites(plan.attention, formats));
  if (const auto* dense = std::get_if<MlpPlan>(&plan.mlp)) {
    add_readers(mlp_sites(*dense, formats));
    return modules;
  }
  const MixtureSites mixture = mixture_sites(std::get<MixturePlan>(plan.mlp), formats);
  append(modules, mixture.routers);
  std::ranges::for_each(mixture.experts, add_readers);
  return modules;
}

}  // namespace narrowgauge
