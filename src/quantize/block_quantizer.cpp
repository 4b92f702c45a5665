#include "quantize/block_quantizer.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/check.h"
#include "model/block_builder.h"
#include "quantize/part_source.h"

namespace narrowgauge {
namespace {

using Detail = InputStatistics::Detail;

/// An expert's static scale also covers so many tokens that were not sent to it, since its own may
/// be few or none.
constexpr std::int64_t kBorrowedTokens = 512;

Observer observer_of(std::map<Tap, Probe>& probes) {
  return [&probes](Tap tap, const Activations& rows) {
    if (const auto found = probes.find(tap); found != probes.end()) {
      found->second.see(rows);
    }
  };
}

/// "model.layers.0.mlp.experts.5"
std::string expert_name(const SourceModule& down) {
  const std::string parent = down.name.substr(0, down.name.rfind('.'));
  return down.expert ? concat(parent, '.', *down.expert) : parent;
}

}  // namespace

BlockQuantizer::BlockQuantizer(const Workshop& workshop)
    : shop_(workshop), draft_(workshop.recipe, workshop.source, workshop.plan.checkpoint_dtype) {}

void BlockQuantizer::quantize_block(std::int64_t index) {
  const BlockPlan& block = shop_.plan.blocks[index];
  const PartSource result(shop_.source, draft_.part());

  quantize_attention(block);
  if (shop_.sweep != nullptr) {
    const BlockAttention attention =
        build_attention(plan_block(shop_.plan, index, result).attention, result, shop_.plan.device);
    shop_.sweep->advance([&](const Pass& pass) { pass.run(attention, 0); }, block.cache);
  }

  if (const auto* mixture = std::get_if<MixturePlan>(&block.mlp)) {
    quantize_mixture(*mixture);
  } else {
    quantize_mlp(std::get<MlpPlan>(block.mlp));
  }
  if (shop_.sweep != nullptr) {
    const BlockMlp mlp =
        build_mlp(plan_block(shop_.plan, index, result), result, shop_.plan.device);
    shop_.sweep->advance([&](const Pass& pass) { pass.run(mlp); });
  }
}

void BlockQuantizer::quantize_head() {
  const Sites sites = {head_site(shop_.plan, shop_.source, shop_.formats)};
  Probes probes = probes_for(sites);
  show(all_rows(), [&](const Activations& rows) { probes.at(Tap::input).see(rows); });
  settle(sites, probes);
}

void BlockQuantizer::quantize_attention(const BlockPlan& block) {
  const Sites sites = attention_sites(block.attention, shop_.formats);
  Probes probes = probes_for(sites);
  if (shop_.recipe.cache_codes) {
    const Probe::Description stored = {.columns =
                                           block.cache.key_value_heads * block.cache.key_size};
    probes.try_emplace(Tap::keys, shop_.context, stored);
    probes.try_emplace(Tap::values, shop_.context, stored);
  }
  if (shop_.sweep != nullptr) {
    const BlockAttention layer = build_attention(block.attention, shop_.source, shop_.plan.device);
    shop_.sweep->rehearse([&](const Pass& pass) { pass.observe(layer, 0, observer_of(probes)); },
                          block.cache);
  }
  settle(sites, probes);
  if (shop_.recipe.cache_codes) {
    draft_.fix_cache_scales(sites.back().readers.back(), probes.at(Tap::keys).statistics(),
                            probes.at(Tap::values).statistics());
  }
}

void BlockQuantizer::quantize_mlp(const MlpPlan& plan) {
  const Sites sites = mlp_sites(plan, shop_.formats);
  Probes probes = probes_for(sites);
  if (shop_.sweep != nullptr) {
    observe(build_mlp(plan, /*interleaved=*/false, shop_.source, shop_.plan.device), all_rows(),
            probes);
  }
  settle(sites, probes);
}

void BlockQuantizer::quantize_mixture(const MixturePlan& plan) {
  const MixtureSites sites = mixture_sites(plan, shop_.formats);
  {
    const bool is_studied =
        shop_.recipe.smooths() || std::ranges::any_of(sites.routers, &Module::is_quantized);
    Probe input =
        probe_for(sites.input, is_studied ? draft_.detail_for(sites.input) : Detail::columns);
    show(all_rows(), [&](const Activations& rows) { input.see(rows); });
    draft_.smooth(sites.input, input.statistics());
    draft_.fix_input_scales(sites.input, input.statistics());
    draft_.round(sites.routers, input.statistics());
  }

  std::vector<TokenRows> rows(plan.experts.size());
  if (shop_.sweep != nullptr) {
    rows = rows_by_expert(shop_.context, shop_.sweep->hidden(),
                          build_router(plan, shop_.source, shop_.plan.device));
  }
  for (std::size_t index = 0; index < plan.experts.size(); ++index) {
    quantize_expert(plan.experts[index], plan.interleaved, sites.experts[index], rows[index]);
  }
  if (plan.shared) {
    quantize_expert(*plan.shared, /*interleaved=*/false, sites.experts.back(), all_rows());
  }
}

void BlockQuantizer::quantize_expert(const MlpPlan& plan, bool interleaved, const Sites& sites,
                                     const TokenRows& rows) {
  Probes probes = probes_for(sites);
  if (shop_.sweep == nullptr) {
    settle(sites, probes);
    return;
  }
  const Site& inner = sites.front();
  if (rows.empty() && std::ranges::any_of(sites, &Site::has_quantized_readers)) {
    unreached_.push_back(expert_name(inner.readers.front().source));
  }
  const Mlp expert = build_mlp(plan, interleaved, shop_.source, shop_.plan.device);
  observe(expert, rows, probes);
  Probes ranges;
  if (inner.needs_input_scales()) {
    TokenRows wider;
    std::ranges::set_union(rows, spread_rows(kBorrowedTokens, shop_.sweep->tokens()),
                           std::back_inserter(wider));
    ranges.emplace(Tap::inner, probe_for(inner, Detail::columns));
    observe(expert, wider, ranges);
  }
  settle(sites, probes, std::move(ranges));
}

void BlockQuantizer::settle(const Sites& sites, Probes& probes, Probes ranges) {
  for (const Site& site : sites) {
    if (!site.tap) {
      draft_.round(site.readers, probe_for(site, draft_.detail_for(site)).statistics());
      continue;
    }
    InputStatistics& inputs = probes.at(*site.tap).statistics();
    draft_.smooth(site, inputs);
    if (const auto range = ranges.find(*site.tap); range != ranges.end()) {
      draft_.follow_smoothing(site, range->second.statistics());
      draft_.fix_input_scales(site, range->second.statistics());
    } else {
      draft_.fix_input_scales(site, inputs);
    }
    draft_.round(site.readers, inputs);
    probes.erase(*site.tap);
  }
}

Probe BlockQuantizer::probe_for(const Site& site, Detail detail) const {
  Probe::Description description = {.columns = site.columns(), .detail = detail};
  if (site.norm) {
    description.norm = read_norm(*site.norm, shop_.source);
  }
  return {shop_.context, description};
}

BlockQuantizer::Probes BlockQuantizer::probes_for(const Sites& sites) const {
  Probes probes;
  for (const Site& site : sites) {
    if (site.tap) {
      probes.emplace(*site.tap, probe_for(site, draft_.detail_for(site)));
    }
  }
  return probes;
}

TokenRows BlockQuantizer::all_rows() const {
  const std::int64_t tokens = shop_.sweep != nullptr ? shop_.sweep->tokens() : 0;
  return spread_rows(tokens, tokens);
}

void BlockQuantizer::show(const TokenRows& rows,
                          const std::function<void(const Activations&)>& visit) const {
  if (!rows.empty()) {
    for_each_chunk(shop_.context, shop_.sweep->hidden(), shop_.plan.config.hidden_size, rows,
                   visit);
  }
}

void BlockQuantizer::observe(const Mlp& mlp, const TokenRows& rows, Probes& probes) const {
  show(rows,
       [&](const Activations& chunk) { mlp.observe(shop_.context, chunk, observer_of(probes)); });
}

}  // namespace narrowgauge
