#include "model/module_planner.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

/// A type that holds the values of both.
DType common_type(DType first, DType second) {
  return first == second ? first : DType::f32;
}

}  // namespace

bool same_format(const ProjectionPlan& first, const ProjectionPlan& second) {
  return first.spec == second.spec;
}

ModulePlanner::ModulePlanner(const WeightSource& source, const LoadOptions& options, Device device,
                             Vocabulary vocabulary)
    : source_(source),
      options_(options),
      device_(device),
      vocabulary_(std::move(vocabulary)),
      checkpoint_dtype_(source.type_of(vocabulary_table(vocabulary_.embedding, vocabulary_.head))),
      dtype_(options.dtype.value_or(device.is_host() ? DType::f32 : checkpoint_dtype_)) {}

DType ModulePlanner::claim(const TensorRequest& request) {
  const DType type = source_.type_of(request);
  claimed_[request.name] =
      std::reduce(request.shape.begin(), request.shape.end(), std::int64_t{1}, std::multiplies());
  return type;
}

/// The type in which unquantized weights are kept. Tensor cores want both operands alike.
DType ModulePlanner::kept_type(DType stored) const {
  return !device_.is_host() && dtype_ != DType::f32 ? dtype_ : stored;
}

WeightSpec ModulePlanner::spec(const std::optional<Scheme>& wanted, DType stored,
                               const Shape& shape) const {
  const Scheme scheme = wanted.value_or(Scheme{});
  const DType element = scheme.weights ? scheme.weights->element : kept_type(stored);
  return {.scheme = scheme, .element = element, .n = shape[0], .k = shape[1]};
}

TensorRequest ModulePlanner::vocabulary_table(const std::string& own,
                                              const std::string& twin) const {
  const bool borrows =
      vocabulary_.tied && !source_.contains(own + ".weight") && source_.contains(twin + ".weight");
  return {.name = (borrows ? twin : own) + ".weight", .shape = vocabulary_.shape};
}

ProjectionPlan ModulePlanner::projection(std::string_view name, const Modules& modules) {
  ProjectionPlan plan = {.name = name, .math = options_.math};
  const std::int64_t total = std::reduce(modules.outputs.begin(), modules.outputs.end());
  std::optional<DType> stored;
  for (std::size_t part = 0; part < modules.names.size(); ++part) {
    const std::string module = concat(modules.parent, modules.names[part]);
    const std::int64_t outputs = modules.names.size() == 1 ? total : modules.outputs[part];
    plan.weights.push_back({module + ".weight", {outputs, modules.inputs}, modules.transposed});
    const DType type = claim(plan.weights.back());
    stored = common_type(stored.value_or(type), type);
    if (modules.biased) {
      plan.biases.push_back({module + ".bias", {outputs}});
      claim(plan.biases.back());
    }
  }
  plan.spec = spec(options_.scheme, stored.value_or(DType::f32), {total, modules.inputs});
  return plan;
}

ProjectionPlan ModulePlanner::head() {
  const TensorRequest weight = vocabulary_table(vocabulary_.head, vocabulary_.embedding);
  return {
      .name = "head",
      .spec = spec(options_.head_scheme, claim(weight), weight.shape),
      .weights = {weight},
      .math = options_.math,
  };
}

EmbeddingPlan ModulePlanner::embedding(const std::optional<TensorRequest>& positions) {
  EmbeddingPlan plan = {.tokens = vocabulary_table(vocabulary_.embedding, vocabulary_.head),
                        .positions = positions};
  const DType stored = claim(plan.tokens);
  plan.dtype = kept_type(positions ? common_type(stored, claim(*positions)) : stored);
  return plan;
}

std::int64_t ModulePlanner::parameters() const {
  std::int64_t total = 0;
  for (const auto& [name, elements] : claimed_) {
    total += elements;
  }
  return total;
}

std::vector<std::string> ModulePlanner::warnings(
    std::span<const std::string_view> ignored_endings) const {
  std::vector<std::string> warnings;
  for (const std::string& name : source_.names()) {
    const auto ends_name = [&name](std::string_view end) { return name.ends_with(end); };
    if (!claimed_.contains(name) && std::ranges::none_of(ignored_endings, ends_name)) {
      warnings.push_back(source_.locate(name) + " is not used by this model");
    }
  }
  if (!device_.is_host() && !options_.dtype && dtype_ == DType::f32) {
    warnings.emplace_back(
        "the checkpoint is float32, and so are the activations; dtype bfloat16 would make "
        "full use of the GPU's tensor cores");
  }
  return warnings;
}

}  // namespace narrowgauge
