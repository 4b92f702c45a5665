#include "model/plan_split.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>

#include "core/check.h"
#include "layers/shares.h"

namespace narrowgauge {
namespace {

using Ranks = std::shared_ptr<Collectives>;

/// One of the matrices that a projection stacks, such as k, and this rank's rows of it.
struct Section {
  std::int64_t extent = 0;
  Interval own;
};

/// The shares of its modules have been set.
void settle_outputs(ProductPlan& product) {
  std::int64_t whole_first = 0;
  product.spec.n = 0;
  std::vector<UpdatePlan::Part> none;
  std::vector<UpdatePlan::Part>& updates = product.update ? product.update->parts : none;
  auto update = updates.begin();
  for (std::size_t index = 0; index < product.parts.size(); ++index) {
    if (update != updates.end() && update->first_output == whole_first) {
      update->first_output = product.spec.n;
      update->share = product.shares[index];
      ++update;
    }
    whole_first += product.parts[index].spec.n;
    product.spec.n += product.shares[index].output_count();
  }
}

/// A module holds one section or more.
void split_outputs(ProjectionPlan& projection, const std::vector<Section>& sections,
                   const Ranks& ranks) {
  auto section = sections.begin();
  for (ProductPlan& product : projection.products) {
    for (const StoredWeight& module : product.parts) {
      ModuleShare share = {.outputs = {}, .inputs = {.count = module.spec.k}, .ranks = ranks};
      for (std::int64_t first = 0; first < module.spec.n; first += (section++)->extent) {
        share.outputs.push_back({first + section->own.first, section->own.count});
      }
      product.shares.push_back(std::move(share));
    }
    settle_outputs(product);
  }
}

/// For a projection of one module.
void split_inputs(ProjectionPlan& projection, const InputSplit& split) {
  ProductPlan& product = projection.products.front();
  const std::int64_t unit = activation_unit(product.spec.scheme);
  for (const Interval& share : split.shares) {
    require(share.first % unit == 0, "tensor parallel: ", product.modules.front(), " has ",
            product.spec.k, " inputs, which scheme ", product.spec.scheme.name(),
            " quantizes in groups of ", unit, ", but the share of one of ", split.shares.size(),
            " ranks would begin at ", share.first);
  }
  if (product.update) {
    const std::optional<StoredTensor>& magnitudes = product.update->parts.front().lora.magnitudes;
    require(!magnitudes, "tensor parallel: cannot split the inputs of ", product.modules.front(),
            ", as DoRA needs whole rows; merge the adapter with peft");
  }
  const Interval own = split.shares.at(split.ranks->rank());
  product.shares = {{.outputs = {{.count = product.spec.n}},
                     .inputs = own,
                     .ranks = split.ranks,
                     .splits_inputs = true}};
  settle_outputs(product);
  product.spec.k = own.count;
  projection.split = split;
}

void keep_scales(std::vector<float>& scales, const Interval& heads) {
  if (scales.size() > 1) {
    scales = {scales.begin() + heads.first, scales.begin() + heads.end()};
  }
}

void keep_cached_heads(CacheLayer& cache, const Interval& heads) {
  if (!cache.latent) {
    cache.key_value_heads = heads.count;
    keep_scales(cache.key_scales, heads);
    keep_scales(cache.value_scales, heads);
  }
}

void split_heads(BlockPlan& block, const Ranks& ranks) {
  AttentionPlan& attention = block.attention;
  const Heads heads = attention.spec.heads;
  const std::vector<HeadShare> shares = head_shares(heads, ranks->ranks(), "tensor parallel");
  const HeadShare& own = shares.at(ranks->rank());
  const auto of_queries = [&](std::int64_t size) {
    return Section{heads.query * size, own.query.times(size)};
  };
  if (std::optional<LatentPlan>& latent = attention.latent) {
    const std::int64_t expanded = heads.size - latent->spec.shared + heads.value_size();
    split_outputs(latent->query, {of_queries(heads.size)}, ranks);
    split_outputs(latent->expansion, {of_queries(expanded)}, ranks);
  } else {
    const Section keys = {heads.key_value * heads.size, own.key_value.times(heads.size)};
    split_outputs(attention.input, {of_queries(heads.size), keys, keys}, ranks);
  }

  InputSplit results = {.ranks = ranks};
  for (const HeadShare& share : shares) {
    results.shares.push_back(share.query.times(heads.value_size()));
  }
  split_inputs(attention.output, results);
  attention.spec.heads = own.of(heads);
  attention.first_head = own.query.first;
  keep_cached_heads(block.cache, own.key_value);
}

/// `interleaved` is as in `ExpertLayout`.
void split_width(MlpPlan& mlp, const InputSplit& split, bool interleaved = false) {
  const Section inner = {split.shares.back().end(), split.shares.at(split.ranks->rank())};
  const Section pairs = {2 * inner.extent, inner.own.times(2)};
  split_outputs(mlp.up, interleaved ? std::vector{pairs} : std::vector{inner, inner}, split.ranks);
  split_inputs(mlp.down, split);
}

InputSplit inner_split(const MlpPlan& mlp, std::int64_t unit, const Ranks& ranks) {
  const ProductPlan& down = mlp.down.products.front();
  const std::string what = concat("tensor parallel: the inputs of ", down.modules.front());
  return {.ranks = ranks, .shares = inner_shares(down.spec.k, unit, ranks->ranks(), what)};
}

void split_experts(std::span<MlpPlan> experts, const Ranks& ranks, bool interleaved) {
  if (!ranks) {
    return;
  }
  std::int64_t unit = 1;
  for (const MlpPlan& expert : experts) {
    const ProductPlan& down = expert.down.products.front();
    unit = std::lcm(unit, expert_input_unit(down.spec.scheme, !down.input().groups.empty(),
                                            down.input().scale.has_value()));
  }
  InputSplit split = inner_split(experts.front(), unit, ranks);
  split.sums = false;
  for (MlpPlan& expert : experts) {
    split_width(expert, split, interleaved);
  }
}

void split_mlp(MlpPlan& mlp, const Parallel& parallel) {
  if (parallel.tensor) {
    const ProductPlan& down = mlp.down.products.front();
    const std::int64_t unit = input_unit(down.spec.scheme, !down.input().groups.empty());
    split_width(mlp, inner_split(mlp, unit, parallel.tensor));
  }
}

void split_mlp(MixturePlan& mixture, const Parallel& parallel) {
  const MixtureShare& share = mixture.share = MixtureShare(parallel);
  std::vector<MlpPlan>& experts = mixture.experts;
  const Interval own = share.experts(std::ssize(experts), "expert parallel: the experts");
  split_experts(experts, share.routed_ranks(), mixture.interleaved);
  mixture.foreign_before = own.first;
  mixture.foreign_after = std::ssize(experts) - own.end();
  experts.erase(experts.begin() + own.end(), experts.end());
  experts.erase(experts.begin(), experts.begin() + own.first);

  if (mixture.shared) {
    split_experts({&*mixture.shared, 1}, share.shared_ranks(), /*interleaved=*/false);
  }
  if (!share.has_shared()) {
    mixture.shared.reset();
  }
}

void split_vocabulary(DecoderPlan& plan, const Ranks& ranks) {
  const std::int64_t tokens = plan.config.vocabulary;
  const std::vector<Interval> shares =
      inner_shares(tokens, 1, ranks->ranks(), "tensor parallel: the vocabulary");
  plan.embedding.own_tokens = shares.at(ranks->rank());
  split_outputs(plan.head, {{tokens, plan.embedding.own_tokens}}, ranks);
  plan.ranks.vocabulary = {.ranks = ranks, .shares = shares};
}

/// A mixture's products quantize each token on its own.
void check_tokens_are_independent(const BlockPlan& block) {
  const bool is_dense = std::holds_alternative<MlpPlan>(block.mlp);
  for (const ProjectionPlan* projection :
       is_dense ? block.projections() : block.attention.projections()) {
    for (const ProductPlan& product : projection->products) {
      const Scheme& scheme = product.spec.scheme;
      require(expert_scheme(scheme) == scheme || product.input().scale, "context parallel: scheme ",
              scheme.name(), " of ", product.modules.front(),
              " computes one scale over all tokens, of which a rank has only some; use a scale for "
              "each token, a calibrated one, or weight-only");
    }
  }
}

/// Of a block whose heads are this tensor rank's.
void split_tokens(BlockPlan& block, const Ranks& ranks) {
  check_tokens_are_independent(block);
  const std::vector<HeadShare> shares =
      head_shares(block.attention.spec.heads, ranks->ranks(), "context parallel");
  block.attention.context_ranks = ranks;
  keep_cached_heads(block.cache, shares.at(ranks->rank()).key_value);
}

/// Of every tensor rank, since some may have fewer than this one.
void check_context_heads(const Heads& heads, const Parallel& parallel) {
  const std::int64_t tensor_ranks = parallel.tensor ? parallel.tensor->ranks() : 1;
  const std::string what =
      tensor_ranks > 1 ? concat("context parallel, in one of ", tensor_ranks, " tensor ranks")
                       : "context parallel";
  for (const HeadShare& share : head_shares(heads, tensor_ranks, "tensor parallel")) {
    std::ignore = head_shares(share.of(heads), parallel.context->ranks(), what);
  }
}

void check_groups(const DecoderPlan& plan, const Parallel& parallel) {
  const auto is_mixture = [](const BlockPlan& block) {
    return std::holds_alternative<MixturePlan>(block.mlp);
  };
  if (parallel.expert) {
    require(std::ranges::any_of(plan.blocks, is_mixture), "expert parallel: this ",
            plan.config.family, " model has no experts to split among ", parallel.expert->ranks(),
            " ranks");
  }
  if (parallel.context) {
    require(parallel.context != parallel.tensor && parallel.context != parallel.expert,
            "context parallel: its ranks have different tokens, so they cannot also be the group "
            "that splits the weights");
    check_context_heads(plan.config.heads, parallel);
  }
}

}  // namespace

void keep_share(DecoderPlan& plan, const Parallel& parallel) {
  check_groups(plan, parallel);
  for (BlockPlan& block : plan.blocks) {
    if (parallel.tensor) {
      split_heads(block, parallel.tensor);
    }
    std::visit([&](auto& mlp) { split_mlp(mlp, parallel); }, block.mlp);
    if (parallel.context) {
      split_tokens(block, parallel.context);
    }
  }
  if (parallel.tensor) {
    split_vocabulary(plan, parallel.tensor);
  }
  if (parallel.context) {
    plan.ranks.tokens = {.ranks = parallel.context};
  }
}

}  // namespace narrowgauge
