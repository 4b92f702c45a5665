#include "model/module_planner.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/check.h"
#include "formats/weight_draft.h"
#include "layers/token_table.h"

namespace narrowgauge {
namespace {

/// A type that holds the values of both.
DType common_type(DType first, DType second) {
  return first == second ? first : DType::f32;
}

/// Which of the steps before a product a weight needs.
auto input_steps(const InputSide& input) {
  return std::tuple(input.groups.empty(), input.multipliers.empty(), input.scale.has_value(),
                    input.limits);
}

/// The type of the model that a table came from, as far as the table tells.
DType float_type_of(const WeightSpec& table) {
  const DType type = table.scheme.weights ? table.scheme.weights->scale_type : table.element;
  return is_float(type) ? type : DType::bf16;
}

/// A stack counts as a whole.
std::int64_t parameter_count(const Shape& shape, const std::optional<StackPlace>& place) {
  const std::int64_t experts = place ? place->experts : 1;
  return std::reduce(shape.begin(), shape.end(), experts, std::multiplies());
}

/// Whether one product can serve both without a change to any value.
bool can_merge(const ProductPlan& first, const ProductPlan& second) {
  return with_row_scales(first.spec.scheme) == with_row_scales(second.spec.scheme) &&
         first.keeps_codes == second.keeps_codes && first.input() == second.input();
}

void merge(ProductPlan& product, const ProductPlan& more) {
  product.name += '+' + more.name;
  product.spec.n += more.spec.n;
  product.spec.element = common_type(product.spec.element, more.spec.element);
  product.parts.insert(product.parts.end(), more.parts.begin(), more.parts.end());
  product.modules.insert(product.modules.end(), more.modules.begin(), more.modules.end());
  product.biases.insert(product.biases.end(), more.biases.begin(), more.biases.end());
}

/// What decides the kernels of a product's adapter.
auto update_steps(const ProductPlan& product) {
  const std::optional<UpdatePlan>& update = product.update;
  return std::tuple(update ? update->rank() : 0, update && update->parts.front().lora.magnitudes);
}

}  // namespace

std::string first_few(const std::vector<std::string>& names) {
  const std::ptrdiff_t shown = std::min<std::ptrdiff_t>(std::ssize(names), 3);
  const std::vector<std::string_view> first(names.begin(), names.begin() + shown);
  const std::ptrdiff_t rest = std::ssize(names) - shown;
  return concat(comma_separated(first), rest > 0 ? concat(" and ", rest, " more") : "");
}

std::int64_t UpdatePlan::rank() const {
  std::int64_t total = 0;
  for (const Part& part : parts) {
    total += part.lora.a.shape[0];
  }
  return total;
}

const InputSide& ProductPlan::input() const {
  static const InputSide kUntouched;
  return keeps_codes ? parts.front().input : kUntouched;
}

ModuleShare ProductPlan::share(std::size_t part) const {
  return shares.empty() ? ModuleShare::whole(parts[part].spec) : shares[part];
}

bool same_format(const ProductPlan& first, const ProductPlan& second) {
  return first.spec == second.spec && input_steps(first.input()) == input_steps(second.input());
}

bool same_format(const ProjectionPlan& first, const ProjectionPlan& second) {
  // Under act-order a share is padded, by as much as its own order asks.
  if (first.split && !first.products.front().input().groups.empty()) {
    return false;
  }
  return std::ranges::equal(first.products, second.products, [](const auto& a, const auto& b) {
    return same_format(a, b) && update_steps(a) == update_steps(b);
  });
}

ModulePlanner::ModulePlanner(const WeightSource& source, const LoadOptions& options, Device device,
                             Vocabulary vocabulary)
    : source_(source),
      options_(options),
      device_(device),
      vocabulary_(std::move(vocabulary)),
      checkpoint_dtype_(float_type_of(source.weight(token_table()).spec)),
      dtype_(options.dtype.value_or(device.is_host() ? DType::f32 : checkpoint_dtype_)) {}

TensorRequest ModulePlanner::claim(TensorRequest request) {
  std::ignore = source_.type_of(request);
  used_.insert(request.name);
  parameters_[request.name] = parameter_count(request.shape, request.place);
  return request;
}

bool ModulePlanner::is_stored(const std::string& module) const {
  return source_.contains(module + ".weight") || source_.contains(module) ||
         source_.is_quantized(module);
}

StoredWeight ModulePlanner::claim_weight(const WeightRequest& request) {
  StoredWeight weight = source_.weight(request);
  used_.insert(weight.tensors.begin(), weight.tensors.end());
  warnings_.insert(weight.warnings.begin(), weight.warnings.end());
  parameters_[request.module] = parameter_count({weight.spec.n, weight.spec.k}, request.place);
  finds_quantized_ = finds_quantized_ || weight.spec.scheme.weights;
  return weight;
}

/// The type in which unquantized weights are kept. Tensor cores want both operands alike.
DType ModulePlanner::kept_type(const WeightSpec& stored) const {
  if (!device_.is_host() && dtype_ != DType::f32) {
    return dtype_;
  }
  return stored.scheme.weights ? DType::f32 : stored.element;
}

/// Tied tables are usually stored once, under either name.
WeightRequest ModulePlanner::vocabulary_table(const std::string& own,
                                              const std::string& twin) const {
  const bool borrows = vocabulary_.tied && !is_stored(own) && is_stored(twin);
  return {.module = borrows ? twin : own, .shape = vocabulary_.shape};
}

WeightRequest ModulePlanner::token_table() const {
  WeightRequest request = vocabulary_table(vocabulary_.embedding, vocabulary_.head);
  request.weight_only = true;
  return request;
}

ProductPlan ModulePlanner::product(WeightRequest request, const std::optional<Scheme>& wanted) {
  request.weight_only = options_.weight_only || wanted;
  const StoredWeight stored = claim_weight(request);
  const bool is_quantized = stored.spec.scheme.weights.has_value();
  ProductPlan product = {.name = request.module.substr(request.module.rfind('.') + 1),
                         .spec = stored.spec,
                         .parts = {stored},
                         .modules = {request.module},
                         .place = request.place,
                         .keeps_codes = is_quantized && !wanted};
  if (product.keeps_codes) {
    return product;
  }

  Scheme& scheme = product.spec.scheme = wanted.value_or(Scheme{});
  if (options_.weight_only) {
    scheme.activations.reset();
  }
  product.spec.element = scheme.weights ? scheme.weights->element : kept_type(stored.spec);
  if (is_quantized && scheme.weights) {
    warnings_.insert(concat("weights that are already quantized are requantized to ", scheme.name(),
                            ", so the errors of both add up; without a scheme they are used as "
                            "stored"));
  }
  return product;
}

ProductPlan ModulePlanner::product(const Modules& modules, std::size_t index,
                                   const std::optional<Scheme>& wanted) {
  const std::int64_t outputs = modules.names.size() == 1
                                   ? std::reduce(modules.outputs.begin(), modules.outputs.end())
                                   : modules.outputs[index];
  const WeightRequest request = {.module = concat(modules.parent, modules.names[index]),
                                 .shape = Shape{outputs, modules.inputs},
                                 .transposed = modules.transposed,
                                 .place = modules.place};
  ProductPlan plan = product(request, wanted);
  if (modules.biased) {
    plan.biases = {
        claim({.name = request.tensor(".bias"), .shape = {outputs}, .place = modules.place})};
  }
  return plan;
}

ProjectionPlan ModulePlanner::projection(std::string_view name, const Modules& modules) {
  ProjectionPlan plan = {.name = name, .math = options_.math};
  for (std::size_t index = 0; index < modules.names.size(); ++index) {
    ProductPlan part = product(modules, index, options_.scheme);
    const std::string& module = part.modules.front();
    const bool is_new = !modules.place || modules.place->expert == 0;
    if (is_new && !source_.is_quantized(module) && source_.is_declared_quantized(module)) {
      unexpected_floats_.push_back(part.parts.front().location);
    }

    if (!plan.products.empty() && can_merge(plan.products.back(), part)) {
      merge(plan.products.back(), part);
    } else {
      plan.products.push_back(std::move(part));
    }
  }
  return plan;
}

ProjectionPlan ModulePlanner::unquantized(std::string_view name, const Modules& module) {
  return {.name = name, .products = {product(module, 0, Scheme{})}};
}

ProjectionPlan ModulePlanner::head() {
  const WeightRequest table = vocabulary_table(vocabulary_.head, vocabulary_.embedding);
  return {
      .name = "head", .products = {product(table, options_.head_scheme)}, .math = options_.math};
}

EmbeddingPlan ModulePlanner::embedding(const std::optional<TensorRequest>& positions) {
  EmbeddingPlan plan = {.tokens = claim_weight(token_table())};
  plan.own_tokens = {.count = plan.tokens.spec.n};
  plan.dtype = kept_type(plan.tokens.spec);
  if (has_cheap_rows(device_) && plan.tokens.input == InputSide{}) {
    const WeightRequest head = vocabulary_table(vocabulary_.head, vocabulary_.embedding);
    plan.is_packed = plan.tokens.spec.scheme.weights.has_value();
    plan.is_head = head.module == token_table().module &&
                   (!options_.head_scheme || (!plan.is_packed && !options_.head_scheme->weights));
  }
  if (positions) {
    plan.positions = claim_weight({.module = positions->name.substr(0, positions->name.rfind('.')),
                                   .shape = positions->shape,
                                   .weight_only = true});
    plan.dtype = common_type(plan.dtype, kept_type(plan.positions->spec));
  }
  return plan;
}

StoredCacheScales ModulePlanner::cache_scales(const std::string& module, std::int64_t heads) {
  StoredCacheScales stored = source_.cache_scales(module.substr(0, module.rfind('.')), heads);
  used_.insert(stored.tensors.begin(), stored.tensors.end());
  return stored;
}

std::int64_t ModulePlanner::parameters() const {
  std::int64_t total = 0;
  for (const auto& [name, elements] : parameters_) {
    total += elements;
  }
  return total;
}

std::vector<std::string> ModulePlanner::unused_tensors(std::span<const std::string> ignored) const {
  std::vector<std::string> unused;
  for (const std::string& name : source_.names()) {
    const auto is_in_name = [&name](std::string_view part) {
      return name.find(part) != std::string::npos;
    };
    if (!used_.contains(name) && std::ranges::none_of(ignored, is_in_name) &&
        !source_.is_idle_bias(name)) {
      unused.push_back(name);
    }
  }
  return unused;
}

std::vector<std::string> ModulePlanner::warnings(std::span<const std::string> ignored) const {
  std::vector<std::string> warnings(warnings_.begin(), warnings_.end());
  if (!unexpected_floats_.empty()) {
    const std::string problem =
        *unexpected_floats_.begin() + " holds floats, but the config says that it is quantized";
    require<CheckpointError>(finds_quantized_, problem, ", and no module has codes and scales");
    const std::size_t others = unexpected_floats_.size() - 1;
    warnings.push_back(concat(problem, "; it is used as stored",
                              others > 0 ? concat(", with ", others, " more like it") : ""));
  }
  if (const std::vector<std::string> unused = unused_tensors(ignored); unused.size() == 1) {
    warnings.push_back(source_.locate(unused.front()) + " is not used by this model");
  } else if (!unused.empty()) {
    warnings.push_back(
        concat(unused.size(), " tensors are not used by this model: ", first_few(unused)));
  }
  if (!device_.is_host() && !options_.dtype && dtype_ == DType::f32) {
    warnings.emplace_back(
        "the checkpoint is float32, and so are the activations; dtype bfloat16 would make "
        "full use of the GPU's tensor cores");
  }
  return warnings;
}

}  // namespace narrowgauge
