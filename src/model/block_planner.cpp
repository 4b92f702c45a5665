#include "model/block_planner.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

std::string expert_path(const std::string& mixture, const ExpertLayout& layout,
                        std::int64_t expert) {
  return layout.stacked ? mixture + "experts." : concat(mixture, "experts.", expert, '.');
}

}  // namespace

BlockPlanner::BlockPlanner(const DecoderConfig& config, const LoadOptions& options,
                           std::string_view root, ModulePlanner& modules)
    : config_(config), names_(config.names), options_(options), root_(root), modules_(modules) {}

BlockPlan BlockPlanner::block(std::int64_t index) {
  const std::string path = concat(root_, names_.blocks, '.', index, '.');
  BlockPlan plan = {.attention = attention(path, config_.attention[index]), .mlp = {}};
  if (config_.mixture && config_.mixture->in_layer[index]) {
    plan.mlp = mixture(path, *config_.mixture);
  } else {
    plan.mlp = dense_mlp(path);
  }
  add_cache(path, plan);
  return plan;
}

std::optional<NormPlan> BlockPlanner::norm(std::string_view parent, std::string_view name,
                                           std::int64_t size) {
  if (name.empty()) {
    return std::nullopt;
  }
  NormPlan plan = {.norm = config_.norm,
                   .weight = modules_.claim({concat(parent, name, ".weight"), {size}}),
                   .weight_offset = config_.norm_weight_offset};
  if (config_.norm.kind == Norm::Kind::layer) {
    plan.bias = modules_.claim({concat(parent, name, ".bias"), {size}});
  }
  return plan;
}

AttentionPlan BlockPlanner::attention(const std::string& path, const DecoderAttentionSpec& spec) {
  const std::int64_t hidden = config_.hidden_size;
  const Heads& heads = spec.heads;
  const std::int64_t keys = heads.key_value * heads.size;
  Modules inputs = {.parent = path,
                    .names = names_.qkv,
                    .outputs = {heads.query * heads.size, keys, keys},
                    .inputs = hidden,
                    .biased = config_.biases.qkv,
                    .transposed = names_.transposed};

  AttentionPlan plan = {.spec = spec, .input = {}};
  if (const std::optional<LatentSpec>& sizes = config_.latent) {
    inputs.outputs = {sizes->rank + sizes->shared};
    if (sizes->query_rank) {
      inputs.outputs.insert(inputs.outputs.begin(), *sizes->query_rank);
    }
    plan.input = modules_.projection("compression", inputs);
    plan.latent = latent(path, *sizes);
  } else {
    plan.input = modules_.projection("qkv", inputs);
    plan.query_norm = norm(path, names_.query_norm, heads.size);
    plan.key_norm = norm(path, names_.key_norm, heads.size);
  }
  plan.input.norm = norm(path, names_.attention_norm, hidden);
  plan.output = modules_.projection("output", {.parent = path,
                                               .names = {names_.attention_output},
                                               .outputs = {hidden},
                                               .inputs = heads.query * heads.value_size(),
                                               .biased = config_.biases.output,
                                               .transposed = names_.transposed});
  plan.output_norm = norm(path, names_.attention_output_norm, hidden);
  if (!names_.sinks.empty()) {
    plan.sinks = modules_.claim({concat(path, names_.sinks), {heads.query}});
  }
  return plan;
}

LatentPlan BlockPlanner::latent(const std::string& path, const LatentSpec& spec) {
  const auto latent_norm = [&](std::string_view name, std::int64_t rank) {
    NormPlan plan = norm(path, name, rank).value();
    plan.norm.epsilon = spec.epsilon;
    return plan;
  };
  const Heads& heads = config_.heads;
  const std::int64_t expanded = heads.size - spec.shared + heads.value_size();
  LatentPlan plan = {
      .spec = spec,
      .query =
          modules_.projection("query", {.parent = path,
                                        .names = {names_.latent_query},
                                        .outputs = {heads.query * heads.size},
                                        .inputs = spec.query_rank.value_or(config_.hidden_size)}),
      .norm = latent_norm(names_.key_norm, spec.rank),
      .expansion = modules_.unquantized("expansion", {.parent = path,
                                                      .names = {names_.latent_expansion},
                                                      .outputs = {heads.query * expanded},
                                                      .inputs = spec.rank}),
  };
  plan.query.norm = spec.query_rank ? latent_norm(names_.query_norm, *spec.query_rank)
                                    : norm(path, names_.attention_norm, config_.hidden_size);
  return plan;
}

void BlockPlanner::add_cache(const std::string& path, BlockPlan& block) {
  const DecoderAttentionSpec& spec = block.attention.spec;
  CacheLayer& layer = block.cache = {.key_value_heads = spec.heads.key_value,
                                     .key_size = spec.heads.size,
                                     .codes = options_.cache_codes,
                                     .window = spec.window};
  StoredCacheScales stored =
      modules_.cache_scales(concat(path, names_.qkv.back()), spec.heads.key_value);
  if (const std::optional<LatentSpec>& latent = config_.latent) {
    // Stored scales may have been calibrated on the heads' keys, which this cache does not hold.
    layer.key_value_heads = 1;
    layer.key_size = latent->rank + latent->shared;
    layer.value_size = latent->rank;
    layer.latent = true;
    return;
  }
  block.checkpoint_cache_codes = stored.codes;
  if (stored.codes && stored.codes == layer.codes) {
    layer.key_scales = std::move(stored.scales.keys);
    layer.value_scales = std::move(stored.scales.values);
  }
}

MlpPlan BlockPlanner::mlp(Modules up, std::string_view down, std::int64_t size) {
  const bool gated = config_.gated;
  up.outputs = std::vector(gated ? 2 : 1, size);
  up.inputs = config_.hidden_size;
  Modules last = up;
  last.names = {down};
  last.outputs = {config_.hidden_size};
  last.inputs = size;

  MlpPlan plan = {.up = modules_.projection(gated ? "gate_up" : "up", up),
                  .down = modules_.projection("down", last)};
  plan.up.epilogue = {.activation = config_.activation, .gated = gated};
  return plan;
}

MlpPlan BlockPlanner::dense_mlp(const std::string& path) {
  MlpPlan plan = mlp({.parent = path,
                      .names = names_.up,
                      .biased = config_.biases.mlp,
                      .transposed = names_.transposed},
                     names_.down, config_.mlp_size);
  plan.up.norm = norm(path, names_.mlp_norm, config_.hidden_size);
  plan.down_norm = norm(path, names_.mlp_output_norm, config_.hidden_size);
  return plan;
}

MixturePlan BlockPlanner::mixture(const std::string& block_path, const MixtureSpec& spec) {
  const MixtureNames& names = names_.mixture;
  const auto found = std::ranges::find_if(names.parents, [&](std::string_view parent) {
    return modules_.is_stored(concat(block_path, parent, names.router));
  });
  const std::string path =
      concat(block_path, found != names.parents.end() ? *found : names.parents.front());

  MixturePlan plan = {.routing = spec.routing,
                      .router = modules_.unquantized("router", {.parent = path,
                                                                .names = {names.router},
                                                                .outputs = {spec.experts},
                                                                .inputs = config_.hidden_size,
                                                                .biased = config_.biases.router})};
  plan.router.norm = norm(block_path, names_.mlp_norm, config_.hidden_size);
  if (!names.selection_bias.empty()) {
    plan.selection_bias = modules_.claim({concat(path, names.selection_bias), {spec.experts}});
  }
  add_experts(path, spec, plan);
  if (spec.shared_size > 0) {
    add_shared(path, spec, plan);
  }
  return plan;
}

/// The one in which the first expert has any module. If none does, the usual one names what is
/// missing.
const ExpertLayout& BlockPlanner::expert_layout(const std::string& path) const {
  const std::vector<ExpertLayout>& layouts = names_.mixture.layouts;
  const auto found = std::ranges::find_if(layouts, [&](const ExpertLayout& layout) {
    const auto is_stored = [&](std::string_view name) {
      return modules_.is_stored(concat(expert_path(path, layout, 0), name));
    };
    return std::ranges::any_of(layout.up, is_stored) || is_stored(layout.down);
  });
  return found != layouts.end() ? *found : layouts.front();
}

void BlockPlanner::add_experts(const std::string& path, const MixtureSpec& spec,
                               MixturePlan& plan) {
  const ExpertLayout& layout = expert_layout(path);
  plan.interleaved = layout.interleaved;
  plan.experts.reserve(spec.experts);
  for (std::int64_t index = 0; index < spec.experts; ++index) {
    Modules up = {.parent = expert_path(path, layout, index),
                  .names = layout.up,
                  .biased = config_.biases.experts,
                  .transposed = layout.transposed};
    if (layout.stacked) {
      up.place = StackPlace{.expert = index, .experts = spec.experts};
    }
    MlpPlan& expert = plan.experts.emplace_back(mlp(std::move(up), layout.down, spec.expert_size));
    expert.up.norm = plan.router.norm;
    expert.up.epilogue.clamped_gate = spec.clamped_gate;
  }
}

void BlockPlanner::add_shared(const std::string& path, const MixtureSpec& spec, MixturePlan& plan) {
  const MixtureNames& names = names_.mixture;
  plan.shared = mlp({.parent = path, .names = names.shared_up, .biased = config_.biases.mlp},
                    names.shared_down, spec.shared_size);
  plan.shared->up.norm = plan.router.norm;
  if (!names.shared_gate.empty()) {
    plan.shared_gate = modules_.unquantized("shared_gate", {.parent = path,
                                                            .names = {names.shared_gate},
                                                            .outputs = {1},
                                                            .inputs = config_.hidden_size});
  }
}

}  // namespace narrowgauge
