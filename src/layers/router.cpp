#include "layers/router.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "layers/arguments.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

void check_groups(const Routing& routing, std::int64_t experts) {
  require(routing.groups >= 1 && experts % routing.groups == 0, "routing: groups must divide the ",
          experts, " experts, got ", routing.groups);
  require(1 <= routing.kept_groups && routing.kept_groups <= routing.groups,
          "routing: kept_groups must be 1 to the ", routing.groups, " groups, got ",
          routing.kept_groups);
  const std::int64_t group_size = experts / routing.groups;
  require(routing.top_k <= routing.kept_groups * group_size, "routing: top_k must not exceed the ",
          routing.kept_groups * group_size, " experts of the kept groups, got ", routing.top_k);
  require(routing.group_rank != GroupRank::best_two || routing.groups == 1 || group_size >= 2,
          "routing: group_rank best_two needs two experts in a group, got ", experts, " in ",
          routing.groups, " groups");
}

void check_sparse_mixer(const Routing& routing) {
  require(routing.top_k == 2, "routing: the sparse mixer needs a top_k of 2, got ", routing.top_k);
  require(routing.groups == 1, "routing: the sparse mixer takes no groups, got ", routing.groups);
  require(std::isfinite(routing.mixer_epsilon) && routing.mixer_epsilon >= 0,
          "routing: mixer_epsilon must be finite and not negative, got ", routing.mixer_epsilon);
}

/// The values that an input meets: floats in their own type, and all else in fp32.
Tensor plain_values(const QuantizedWeight& weight, std::string_view what, const Shape& shape) {
  require(weight.codes().shape() == shape, what, " must have the shape ", shape, ", got ",
          weight.codes().shape());
  const std::optional<Tensor>& multipliers = weight.tensors().input_multipliers;
  if (!weight.scheme().weights && !multipliers) {
    return weight.codes();
  }
  Tensor values = dequantize(weight);
  if (multipliers) {
    const std::vector<float> factors = load_row(*multipliers, 0);
    for (std::int64_t row = 0; row < shape.front(); ++row) {
      const std::span row_values = floats_in(values).subspan(row * shape.back());
      std::ranges::transform(factors, row_values, row_values.begin(), std::multiplies());
    }
  }
  return values;
}

/// One below the other, in fp32 unless they share a type.
QuantizedWeight joined(const std::vector<Tensor>& parts) {
  const DType type =
      parts.front().dtype() == parts.back().dtype() ? parts.front().dtype() : DType::f32;
  std::vector<QuantizedWeight> weights;
  weights.reserve(parts.size());
  for (const Tensor& part : parts) {
    weights.emplace_back(Scheme{}, WeightTensors{.codes = convert(part, type)});
  }
  return join(weights);
}

std::optional<Projection> build_product(const Router::Description& description, Device device) {
  const std::int64_t experts = description.experts;
  const std::int64_t columns = description.hidden_size;
  const std::optional<RouterWeights>& router = description.weights;
  std::vector<Tensor> parts;
  if (router) {
    parts.push_back(plain_values(router->weight, "router: the weight", {experts, columns}));
  }
  if (description.shared_gate) {
    parts.push_back(
        plain_values(*description.shared_gate, "router: the shared gate", {1, columns}));
  }
  if (parts.empty()) {
    return std::nullopt;
  }
  const QuantizedWeight weight = joined(parts);
  ProjectionOptions options = {.norm = description.norm};
  if (router && router->bias) {
    options.bias = take_columns(host_floats(*router->bias, "router: the bias", {experts}),
                                index_range(0, weight.out_features(), experts));
  }
  return Projection(weight, device, options);
}

}  // namespace

void check_routing(const Routing& routing, std::int64_t experts) {
  require(1 <= experts && experts <= kMaxExperts, "routing: needs 1 to ", kMaxExperts,
          " experts, got ", experts);
  require(1 <= routing.top_k && routing.top_k <= experts, "routing: top_k must be 1 to the ",
          experts, " experts, got ", routing.top_k);
  require(std::isfinite(routing.factor), "routing: the factor must be finite, got ",
          routing.factor);
  check_groups(routing, experts);
  if (routing.score == RouterScore::sparse_mixer) {
    check_sparse_mixer(routing);
  }
}

Router::Router(const Description& description, Device device)
    : gates_shared_(description.shared_gate.has_value()),
      product_(build_product(description, device)) {
  const std::optional<RouterWeights>& weights = description.weights;
  if (!weights) {
    return;
  }
  routing_ = weights->routing;
  if (weights->selection_bias) {
    require(routing_->score != RouterScore::sparse_mixer,
            "router: the sparse mixer takes no selection bias");
    selection_bias_ = upload(
        host_floats(*weights->selection_bias, "router: the selection bias", {description.experts}),
        device);
  }
}

const float* Router::selection_bias() const {
  return data_of<float>(selection_bias_);
}

Router Router::clone() const {
  Router copy = *this;
  if (product_) {
    copy.product_ = product_->clone();
  }
  return copy;
}

}  // namespace narrowgauge
