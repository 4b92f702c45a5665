#include "model/block_plan.h"

#include <algorithm>
#include <functional>

namespace narrowgauge {
namespace {

using Projections = std::vector<const ProjectionPlan*>;

void append(Projections& all, const Projections& more) {
  all.insert(all.end(), more.begin(), more.end());
}

/// Whether a product of some expert has another input side than the first expert's.
template <class Part>
bool inputs_differ(const MixturePlan& mixture, ProjectionPlan MlpPlan::*product, Part part) {
  const auto key = [&part](const ProductPlan& each) { return std::invoke(part, each.input()); };
  const std::vector<ProductPlan>& first = (mixture.experts.front().*product).products;
  return std::ranges::any_of(mixture.experts, [&](const MlpPlan& expert) {
    return !std::ranges::equal((expert.*product).products, first, {}, key, key);
  });
}

/// What decides, beside their formats, whether and how experts share their launches.
std::vector<bool> expert_traits(const BlockPlan& block) {
  std::vector<bool> traits;
  if (const auto* mixture = std::get_if<MixturePlan>(&block.mlp)) {
    for (const auto product : {&MlpPlan::up, &MlpPlan::down}) {
      traits.push_back(mixture->has_prologue_by_expert(product));
      traits.push_back(inputs_differ(*mixture, product, &InputSide::zero_point));
    }
  }
  return traits;
}

}  // namespace

Projections AttentionPlan::projections() const {
  if (latent) {
    return {&input, &latent->query, &latent->expansion, &output};
  }
  return {&input, &output};
}

Projections MixturePlan::projections() const {
  Projections all = {&router};
  for (const MlpPlan& expert : experts) {
    append(all, expert.projections());
  }
  if (shared) {
    append(all, shared->projections());
  }
  if (shared_gate) {
    all.push_back(&*shared_gate);
  }
  return all;
}

bool MixturePlan::has_prologue_by_expert(ProjectionPlan MlpPlan::*product) const {
  return inputs_differ(*this, product, std::identity());
}

Projections BlockPlan::mlp_projections() const {
  return std::visit([](const auto& plan) { return plan.projections(); }, mlp);
}

Projections BlockPlan::projections() const {
  Projections all = attention.projections();
  append(all, mlp_projections());
  return all;
}

bool same_format(const BlockPlan& first, const BlockPlan& second) {
  return first.attention.spec == second.attention.spec &&
         first.cache.key_scales.empty() == second.cache.key_scales.empty() &&
         expert_traits(first) == expert_traits(second) &&
         std::ranges::equal(first.projections(), second.projections(),
                            [](const auto* a, const auto* b) { return same_format(*a, *b); });
}

}  // namespace narrowgauge
