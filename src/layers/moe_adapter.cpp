#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "core/check.h"
#include "layers/moe_impl.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

/// Checks the part against the weights that it changes: `[N, K]`, after the experts' axis if any.
AdapterPart checked_part(const MoeAdapterPart& part, std::string_view name, const Shape& weight) {
  const Shape& a = part.a.shape();
  const Shape& b = part.b.shape();
  const std::string what = concat("MoeAdapter: ", name, ": ");
  const std::int64_t rank = b.empty() ? 1 : b.back();
  Shape wanted_a = weight;
  Shape wanted_b = weight;
  wanted_a[weight.size() - 2] = rank;
  wanted_b.back() = rank;
  require(a == wanted_a && b == wanted_b, what, "for a rank of ", rank,
          ", a and b must have the shapes ", wanted_a, " and ", wanted_b, ", got ", a, " and ", b);
  require(std::isfinite(part.scale), what, "the scale must be finite, got ", part.scale);
  std::ignore = host_floats(part.a, what + "a");
  std::ignore = host_floats(part.b, what + "b");
  return {.a = part.a, .b = part.b, .scale = part.scale};
}

/// The parts have an axis for the experts, and change a product of `[n, k]`.
LowRankUpdate stacked_update(const std::vector<AdapterPart>& parts, const WeightSpec& product,
                             const Experts& experts) {
  const DType dtype = kept_type(parts, experts.device());
  const auto stack = [&](Tensor AdapterWeights::*matrix) {
    const auto read = [&](std::int64_t expert) {
      std::vector<AdapterPart> own = parts;
      for (AdapterPart& part : own) {
        part.a = expert_of(part.a, expert);
        part.b = expert_of(part.b, expert);
      }
      return ExpertWeight{.weight = kept_matrix(stack_lora(product, own).*matrix, dtype)};
    };
    return Projection(
        PackedWeights::stack({.experts = experts.count(), .read = read}, experts.device()).value(),
        {});
  };
  return {stack(&AdapterWeights::down), stack(&AdapterWeights::up)};
}

std::optional<LowRankUpdate> up_update(const MoeAdapterParts& parts, const Experts& experts) {
  const Shape weight = {experts.count(), experts.inner_size(), experts.hidden_size()};
  const std::int64_t gate_outputs = experts.gated() ? experts.inner_size() : 0;
  std::vector<AdapterPart> halves;
  if (parts.gate) {
    require(experts.gated(), "MoeAdapter: gate: the layer's experts have none");
    halves.push_back(checked_part(*parts.gate, "gate", weight));
  }
  if (parts.up) {
    halves.push_back(checked_part(*parts.up, "up", weight));
    halves.back().first_output = gate_outputs;
  }
  if (halves.empty()) {
    return std::nullopt;
  }
  return stacked_update(
      halves, {.scheme = {}, .n = gate_outputs + experts.inner_size(), .k = experts.hidden_size()},
      experts);
}

LowRankUpdate down_update(const MoeAdapterPart& part, const Experts& experts) {
  const WeightSpec product = {.scheme = {}, .n = experts.hidden_size(), .k = experts.inner_size()};
  return stacked_update({checked_part(part, "down", {experts.count(), product.n, product.k})},
                        product, experts);
}

LowRankUpdate router_update(const MoeAdapterPart& part, const RoutedMlp& mlp) {
  require(mlp.router().routing().has_value(), "MoeAdapter: router: the layer has none");
  const Projection& base = *mlp.router().product();
  const std::vector parts = {checked_part(part, "router", {mlp.experts().count(), base.spec().k})};
  return {base, stack_lora(base.spec(), parts), kept_type(parts, base.device())};
}

RoutedUpdates build_updates(const MoeAdapterParts& parts, const RoutedMlp& mlp) {
  require(!mlp.is_split(), "MoeAdapter: a layer that is split among ranks takes no adapter");
  require(parts.gate || parts.up || parts.down || parts.router,
          "MoeAdapter: needs at least one part, got none");
  RoutedUpdates updates = {.up = up_update(parts, mlp.experts())};
  if (parts.down) {
    updates.down = down_update(*parts.down, mlp.experts());
  }
  if (parts.router) {
    updates.router = router_update(*parts.router, mlp);
  }
  return updates;
}

}  // namespace

MoeAdapter::MoeAdapter(const Moe& layer, const MoeAdapterParts& parts)
    : impl_(std::make_shared<const Impl>(
          Impl{.layer = layer, .updates = build_updates(parts, layer.impl().mlp)})) {}

void MoeAdapter::prepare(Context& context, std::int64_t max_tokens, DType dtype,
                         std::optional<std::int64_t> given_slots) const {
  impl_->layer.impl().prepare(
      context, {.tokens = max_tokens, .dtype = dtype, .given_slots = given_slots}, &impl_->updates);
}

}  // namespace narrowgauge
