#include "model/module_builder.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

/// Rounds a weight to a scheme, or to a float type if the scheme leaves weights unquantized.
QuantizedWeight rounded(const QuantizedWeight& weight, const WeightSpec& spec,
                        const std::string& location) {
  Tensor values = weight.scheme().weights ? plain_values(weight) : weight.codes();
  if (!spec.scheme.weights && values.dtype() != spec.element) {
    values = convert(values, spec.element);
  }
  try {
    return quantize(values, spec.scheme);
  } catch (const InvalidArgument& error) {
    // Scheme, type and shape are known to be good, so the values are at fault.
    throw CheckpointError(concat(location, ": ", error.what()));
  }
}

/// The rows of a gate followed by those of up, in the order that a gated epilogue wants.
Indices interleaved_halves(std::int64_t rows) {
  Indices order(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    order[row] = row / 2 + row % 2 * (rows / 2);
  }
  return order;
}

QuantizedWeight read_weight(const ProductPlan& product, bool gated) {
  std::vector<QuantizedWeight> parts;
  parts.reserve(product.parts.size());
  for (const StoredWeight& part : product.parts) {
    parts.push_back(product.keeps_codes ? part.read()
                                        : rounded(part.read(), product.spec, part.location));
  }
  if (!gated) {
    return join(parts);
  }
  if (parts.size() == 2) {
    return interleave(parts[0], parts[1]);
  }
  WeightDraft both(parts.front());
  both.select_rows(interleaved_halves(product.spec.n));
  return both.finish();
}

Tensor read_bias(const ProductPlan& product, bool gated, const WeightSource& source) {
  const Tensor stacked = Tensor::allocate(DType::f32, {product.spec.n});
  std::byte* next = bytes_in(stacked).data();
  for (const TensorRequest& request : product.biases) {
    const Tensor part = source.read_vector(request);
    next = std::ranges::copy(bytes_in(part), next).out;
  }
  return gated ? take_columns(stacked, interleaved_halves(product.spec.n)) : stacked;
}

Projection build_product(const ProductPlan& product, const ProjectionPlan& plan,
                         const WeightSource& source, Device device) {
  ProjectionOptions options = {.epilogue = plan.product_epilogue(), .math = plan.math};
  if (plan.norm) {
    options.norm = read_norm(*plan.norm, source);
  }
  if (!product.biases.empty()) {
    options.bias = read_bias(product, options.epilogue.gated, source);
  }
  return {read_weight(product, options.epilogue.gated), device, options};
}

/// A band at a time, since a table may be most of a model.
Tensor build_table(const StoredWeight& table, DType dtype, Device device) {
  Tensor result = allocate_on(device, dtype, {table.spec.n, table.spec.k});
  Runtime& runtime = runtime_of(device);
  const std::shared_ptr<void> stream = runtime.make_stream();
  std::byte* next = bytes_in(result).data();
  table.for_each_band(table.band_rows(), [&](const QuantizedWeight& band) {
    const QuantizedWeight rows = rounded(band, {.scheme = {}, .element = dtype}, table.location);
    runtime.copy(bytes_in(rows.codes()), next, stream.get());
    next += bytes_in(rows.codes()).size();
  });
  runtime.synchronize(stream.get());
  return result;
}

}  // namespace

Projection build_projection(const ProjectionPlan& plan, const WeightSource& source, Device device) {
  return build_product(plan.products.front(), plan, source, device);
}

FusedProjection build_fused_projection(const ProjectionPlan& plan, const WeightSource& source,
                                       Device device) {
  std::vector<Projection> parts;
  parts.reserve(plan.products.size());
  for (const ProductPlan& product : plan.products) {
    parts.push_back(build_product(product, plan, source, device));
  }
  const bool gates_apart = plan.epilogue.gated && !plan.product_epilogue().gated;
  return FusedProjection(std::move(parts),
                         gates_apart ? std::optional(plan.epilogue.activation) : std::nullopt);
}

EmbeddingTables build_embedding(const EmbeddingPlan& plan, const WeightSource& /*source*/,
                                Device device) {
  EmbeddingTables tables = {.tokens = build_table(plan.tokens, plan.dtype, device)};
  if (plan.positions) {
    tables.positions = build_table(*plan.positions, plan.dtype, device);
  }
  return tables;
}

}  // namespace narrowgauge
