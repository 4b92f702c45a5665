#include "model/module_builder.h"

#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// Rounds a matrix to a scheme, or to a float type if the scheme leaves weights unquantized.
QuantizedWeight read_matrix(const TensorRequest& request, const Scheme& scheme, DType element,
                            const WeightSource& source) {
  Tensor values = source.read(request);
  if (!scheme.weights && values.dtype() != element) {
    values = convert(values, element);
  }
  try {
    return quantize(values, scheme);
  } catch (const InvalidArgument& error) {
    // Scheme, type and shape are known to be good, so the values are at fault.
    throw CheckpointError(concat(source.locate(request.name), ": ", error.what()));
  }
}

QuantizedWeight read_weight(const ProjectionPlan& plan, const WeightSource& source) {
  std::vector<QuantizedWeight> parts;
  parts.reserve(plan.weights.size());
  for (const TensorRequest& request : plan.weights) {
    parts.push_back(read_matrix(request, plan.spec.scheme, plan.spec.element, source));
  }
  if (parts.size() == 1) {
    return parts[0];
  }
  return plan.epilogue.gated ? interleave(parts[0], parts[1]) : join(parts);
}

/// The parts' biases, in the order of the merged weight's rows.
Tensor read_bias(const ProjectionPlan& plan, const WeightSource& source) {
  Tensor bias = Tensor::allocate(DType::f32, {plan.spec.n});
  auto* merged = static_cast<float*>(bias.data());
  const std::int64_t stride = plan.epilogue.gated ? 2 : 1;
  std::int64_t first = 0;
  for (const TensorRequest& request : plan.biases) {
    const Tensor part = source.read_vector(request);
    for (std::int64_t row = 0; row < part.elements(); ++row) {
      merged[first + row * stride] = static_cast<const float*>(part.data())[row];
    }
    first += plan.epilogue.gated ? 1 : part.elements();
  }
  return bias;
}

}  // namespace

Projection build_projection(const ProjectionPlan& plan, const WeightSource& source, Device device) {
  ProjectionOptions options = {.epilogue = plan.epilogue, .math = plan.math};
  if (plan.norm) {
    options.norm = read_norm(*plan.norm, source);
  }
  if (!plan.biases.empty()) {
    options.bias = read_bias(plan, source);
  }
  return {read_weight(plan, source), device, options};
}

FusedProjection build_fused_projection(const ProjectionPlan& plan, const WeightSource& source,
                                       Device device) {
  return FusedProjection({build_projection(plan, source, device)});
}

EmbeddingTables build_embedding(const EmbeddingPlan& plan, const WeightSource& source,
                                Device device) {
  const auto build = [&](const TensorRequest& table) {
    return upload(read_matrix(table, Scheme{}, plan.dtype, source).codes(), device);
  };
  EmbeddingTables tables = {.tokens = build(plan.tokens)};
  if (plan.positions) {
    tables.positions = build(*plan.positions);
  }
  return tables;
}

}  // namespace narrowgauge
