#include "narrowgauge/moe.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "layers/arguments.h"
#include "layers/moe_impl.h"
#include "layers/moe_split.h"
#include "layers/quantized_tensor.h"
#include "layers/row_runs.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

/// `what` names the layer and the product.
ExpertReader reader_of(const std::vector<QuantizedWeight>& weights,
                       const std::optional<Tensor>& bias, std::int64_t count,
                       std::string_view what) {
  require(std::ssize(weights) == count, what, " needs a weight for each of the ", count,
          " experts, got ", weights.size());
  if (bias) {
    require(bias->shape().size() == 2 && bias->shape().front() == count, what,
            " needs a row of biases for each of the ", count, " experts, got ", bias->shape());
  }
  return [&weights, &bias](std::int64_t expert) {
    return ExpertWeight{.weight = weights[expert],
                        .bias = bias ? std::optional(expert_of(*bias, expert)) : std::nullopt};
  };
}

ExpertSources sources_of(const MoeExperts& experts, std::string_view name,
                         const Allocator& allocator) {
  const std::int64_t count = std::ssize(experts.up);
  const bool gated = !experts.gate.empty();
  require(gated || !experts.gate_bias, name, ": a gate's bias needs a gate, got none");
  return {.count = count,
          .gate = gated ? reader_of(experts.gate, experts.gate_bias, count, concat(name, ": gate"))
                        : nullptr,
          .up = reader_of(experts.up, experts.up_bias, count, concat(name, ": up")),
          .down = reader_of(experts.down, experts.down_bias, count, concat(name, ": down")),
          .activation = {.activation = experts.activation.value_or(gated ? Activation::silu
                                                                         : Activation::gelu),
                         .gated = gated,
                         .clamped_gate = experts.clamped_gate},
          .allocator = allocator};
}

QuantizedWeight shared_gate_of(const Tensor& vector) {
  check_float(vector.dtype(), "Moe: the shared gate");
  require(vector.device().is_host() && vector.shape().size() == 1,
          "Moe: the shared gate must be a vector on the host, got ", vector.shape(), " on ",
          vector.device());
  const Tensor dense = convert(vector, vector.dtype());
  check_finite(dense, "Moe: the shared gate");
  return quantize(reshaped(dense, {1, vector.elements()}), Scheme{});
}

RoutedMlpDescription describe(const MoeExperts& experts, const MoeOptions& options) {
  RoutedMlpDescription description = {
      .router = {}, .experts = sources_of(experts, "Moe", options.allocator), .math = options.math};
  if (const std::optional<MoeRouter>& router = options.router) {
    description.router = {.weight = router->weight,
                          .routing = router->routing,
                          .bias = router->bias,
                          .selection_bias = router->selection_bias};
  }
  if (options.shared) {
    require(options.shared->up.size() == 1, "Moe: shared must be one expert, got ",
            options.shared->up.size());
    description.shared = sources_of(*options.shared, "Moe: shared", options.allocator);
  }
  if (options.shared_gate) {
    description.shared_gate = shared_gate_of(*options.shared_gate);
  }
  keep_share(description, options.parallel);
  return description;
}

void check_call(const RoutedMlp& mlp, const Context& context, const RoutedMlp::Call& call) {
  const Device device = mlp.experts().device();
  require(context.device() == device, "Moe: the layer was built for ", device,
          ", but the context is on ", context.device());
  check_float(call.dtype, "Moe: x");
  if (call.given_slots) {
    require(1 <= *call.given_slots && *call.given_slots <= kMaxExperts,
            "Moe: given routes need 1 to ", kMaxExperts, " slots, got ", *call.given_slots);
  } else {
    require(mlp.router().routing().has_value(),
            "Moe: a layer without a router must be given its routes, got none");
  }
}

void check_routes(const MoeRoutes& routes, const Tensor& x, std::int64_t slots, Device device) {
  Shape shape = x.shape();
  shape.back() = slots;
  check_array(routes.ids, "Moe: the routes' ids", device, DType::i32, shape);
  check_array(routes.weights, "Moe: the routes' weights", device, DType::f32, shape);
}

void check_apart(const Tensor& first, const Tensor& output, std::string_view names) {
  const Device device = output.device();
  require(!CheckedRows::input(first, names, device)
               .may_overlap(CheckedRows::output(output, names, device)),
          "Moe: ", names, " must not overlap, got ", first.shape(), " at ", first.data(), " and ",
          output.shape(), " at ", output.data());
}

/// Neighbours with one adapter share its launches.
std::vector<UpdatedTokens> updated_tokens(const Moe& layer, std::span<const MoeAdapterRun> runs) {
  std::vector<UpdatedTokens> updated;
  std::int64_t end = 0;
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const MoeAdapterRun& run = runs[index];
    const std::int64_t first = std::exchange(end, end + run.rows);
    if (!run.adapter) {
      continue;
    }
    const MoeAdapter::Impl& adapter = run.adapter->impl();
    require(&adapter.layer.impl() == &layer.impl(), "Moe: the adapter of run ", index,
            " was built for another layer");
    if (!updated.empty() && updated.back().updates == &adapter.updates &&
        updated.back().end == first) {
      updated.back().end = end;
    } else if (first < end) {
      updated.push_back({.first = first, .end = end, .updates = &adapter.updates});
    }
  }
  return updated;
}

}  // namespace

Routing routing_named(std::string_view name, const RoutingSizes& sizes) {
  Routing routing = {.top_k = sizes.top_k,
                     .groups = sizes.groups,
                     .kept_groups = sizes.kept_groups,
                     .factor = sizes.factor};
  if (name == "renormalize" || name == "gpt_oss") {
    routing.renormalize = true;
  } else if (name == "device_limited_renormalize") {
    routing.renormalize = sizes.top_k > 1;
    routing.factor = routing.renormalize ? 1 : sizes.factor;
  } else if (name == "deepseek_v3") {
    routing.score = RouterScore::sigmoid;
    routing.group_rank = GroupRank::best_two;
    routing.renormalize = true;
  } else if (name == "sparse_mixer") {
    routing.score = RouterScore::sparse_mixer;
  } else {
    require(name == "none" || name == "device_limited", "routing: unknown name '", name,
            "'; choose from none, renormalize, device_limited, device_limited_renormalize, "
            "deepseek_v3, gpt_oss, sparse_mixer");
  }
  return routing;
}

Tensor expert_of(const Tensor& stacked, std::int64_t expert) {
  const auto slice = std::make_shared<const Tensor>(stacked.slice(0, expert, expert + 1));
  const auto rest = [](const Shape& axes) { return Shape(axes.begin() + 1, axes.end()); };
  return Tensor::view(
      slice->data(), slice->dtype(), rest(slice->shape()),
      {.device = slice->device(), .strides = rest(slice->strides()), .owner = slice});
}

std::vector<QuantizedWeight> quantize_experts(const Tensor& stacked, const Scheme& scheme) {
  check_float(stacked.dtype(), "quantize_experts: the weights");
  require(stacked.shape().size() == 3, "quantize_experts: the weights must be [E, N, K], got ",
          stacked.shape());
  std::vector<QuantizedWeight> weights;
  for (std::int64_t expert = 0; expert < stacked.shape().front(); ++expert) {
    weights.push_back(quantize(expert_of(stacked, expert), scheme));
  }
  return weights;
}

Moe::Moe(const MoeExperts& experts, Device device, const MoeOptions& options)
    : impl_(std::make_shared<const Impl>(Impl{RoutedMlp(describe(experts, options), device)})) {}

Device Moe::device() const {
  return impl_->mlp.experts().device();
}

std::int64_t Moe::experts() const {
  return impl_->mlp.experts().all();
}

std::int64_t Moe::hidden_size() const {
  return impl_->mlp.experts().hidden_size();
}

void Moe::forward(Context& context, const Tensor& x, const Tensor& y, const MoeCall& call) const {
  const RoutedMlp& mlp = impl_->mlp;
  RoutedMlp::Call shape = {.dtype = x.dtype()};
  if (call.given_routes) {
    require(!call.chosen_routes, "Moe: a call that is given its routes chooses none");
    const Tensor& ids = call.given_routes->ids;
    require(ids.shape().size() == x.shape().size(),
            "Moe: the routes' ids must have the leading axes of x, ", x.shape(),
            ", and then one for the slots, got ", ids.shape());
    shape.given_slots = columns_of(ids);
  }
  check_call(mlp, context, shape);
  require(!x.shape().empty() && x.shape().back() == hidden_size(),
          "Moe: x must have the shape [..., ", hidden_size(), "], got ", x.shape());
  require(y.dtype() == x.dtype() && y.shape() == x.shape(), "Moe: y must be like x, ", x.dtype(),
          " ", x.shape(), ", got ", y.dtype(), " ", y.shape());
  const CheckedRows input = CheckedRows::input(x, "Moe: x", device());
  const CheckedRows output = CheckedRows::output(y, "Moe: y", device());
  check_apart(x, y, "x and y");
  check_runs_cover("Moe", call.adapters, input.count);
  const std::vector<UpdatedTokens> updated = updated_tokens(*this, call.adapters);

  shape.tokens = input.count;
  shape.aligned = has_aligned_rows(input.matrix, x.dtype(), hidden_size());
  RoutedMlp::Operands operands = {
      .input = input.matrix, .output = output.matrix, .updated = updated};
  if (const auto& routes = call.given_routes ? call.given_routes : call.chosen_routes) {
    check_routes(*routes, x, mlp.slots(shape), device());
    check_apart(routes->ids, y, "the routes' ids and y");
    check_apart(routes->weights, y, "the routes' weights and y");
    operands.ids = static_cast<std::int32_t*>(routes->ids.data());
    operands.weights = static_cast<float*>(routes->weights.data());
  }
  if (const std::optional<MoeRoutes>& chosen = call.chosen_routes) {
    check_apart(x, chosen->ids, "x and the routes' ids");
    check_apart(x, chosen->weights, "x and the routes' weights");
    check_apart(chosen->ids, chosen->weights, "the routes' ids and weights");
  }
  mlp.forward(context, shape, operands);
}

void Moe::Impl::prepare(Context& context, const RoutedMlp::Call& largest,
                        const RoutedUpdates* updates) const {
  check_call(mlp, context, largest);
  require(0 <= largest.tokens && largest.tokens <= Preparation::kMaxRows,
          "prepare: the number of tokens must be 0 to ", Preparation::kMaxRows, ", got ",
          largest.tokens);
  Preparation preparation(context.impl().hardware());
  // A call on an unaligned input is a copy, and then the call on an aligned one.
  RoutedMlp::Call call = largest;
  call.aligned = false;
  for (call.tokens = std::min(call.tokens, mlp.tokens_at_a_time(call)); call.tokens > 0;
       --call.tokens) {
    mlp.prepare(preparation, call, updates);
  }
  preparation.finish(context);
}

void Moe::prepare(Context& context, std::int64_t max_tokens, DType dtype,
                  std::optional<std::int64_t> given_slots) const {
  impl_->prepare(context, {.tokens = max_tokens, .dtype = dtype, .given_slots = given_slots},
                 nullptr);
}

MoeKernels Moe::explain(Context& context, std::int64_t tokens, DType dtype,
                        std::optional<std::int64_t> given_slots) const {
  const RoutedMlp::Call call = {.tokens = tokens, .dtype = dtype, .given_slots = given_slots};
  check_call(impl_->mlp, context, call);
  require(tokens >= 1, "explain: needs at least one token, got ", tokens);
  const Experts::Kernels kernels = impl_->mlp.explain(call, context.impl().hardware());
  return {.up = kernels.up, .down = kernels.down};
}

}  // namespace narrowgauge
