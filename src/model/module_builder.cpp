#include "model/module_builder.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "checkpoint/stored_values.h"
#include "checkpoint/tensor_files.h"
#include "core/check.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

/// Rounds rows of a weight to a scheme, or to a float type if the scheme leaves weights
/// unquantized.
QuantizedWeight rounded(const StoredWeight& weight, const QuantizedWeight& rows,
                        const WeightSpec& spec) {
  Tensor values = rows.scheme().weights ? weight.plain_values(rows) : rows.codes();
  if (!spec.scheme.weights && values.dtype() != spec.element) {
    values = convert(values, spec.element);
  }
  try {
    return quantize(values, spec.scheme);
  } catch (const InvalidArgument& error) {
    // Scheme, type and shape are known to be good, so the values are at fault.
    throw CheckpointError(concat(weight.location, ": ", error.what()));
  }
}

QuantizedWeight read_part(const StoredWeight& part, const ProductPlan& product) {
  if (product.keeps_codes) {
    return part.read();
  }
  if (part.spec != product.spec || part.spec.scheme.weights) {
    return rounded(part, part.read(), product.spec);
  }
  // Floats that are used as they are need only be checked, and may be most of a model.
  part.for_each_band(part.band_rows(), [&](const QuantizedWeight& band) {
    std::ignore = rounded(part, band, product.spec);
  });
  return part.read();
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
    parts.push_back(read_part(part, product));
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

LowRankUpdate build_update(const UpdatePlan& plan, const Projection& base) {
  const auto load = [](const StoredTensor& stored) { return load_finite(stored, stored.shape); };
  std::vector<AdapterPart> parts;
  parts.reserve(plan.parts.size());
  for (const auto& [lora, first_output] : plan.parts) {
    parts.push_back(
        {.a = load(lora.a),
         .b = load(lora.b),
         .scale = lora.scale,
         .magnitudes = lora.magnitudes ? std::optional(load(*lora.magnitudes)) : std::nullopt,
         .first_output = first_output});
  }
  try {
    return {base, stack_parts(base, parts), plan.dtype};
  } catch (const InvalidArgument& error) {
    // Types and shapes are known to be good, so some value overflows.
    throw CheckpointError(concat(locate(plan.parts.front().lora.a), ": ", error.what()));
  }
}

AdaptedProjection build_product(const ProductPlan& product, const ProjectionPlan& plan,
                                const WeightSource& source, Device device) {
  ProjectionOptions options = {
      .epilogue = plan.product_epilogue(),
      .math = plan.math,
      .limits = product.input().limits,
      .release = [&](const Tensor& rows) { product.parts.front().release(rows); }};
  if (plan.norm) {
    options.norm = read_norm(*plan.norm, source);
  }
  if (!product.biases.empty()) {
    options.bias = read_bias(product, options.epilogue.gated, source);
  }
  const Projection base(read_weight(product, options.epilogue.gated), device, options);
  return AdaptedProjection(
      base, product.update ? std::optional(build_update(*product.update, base)) : std::nullopt);
}

/// Writes as many ones as `product` has outputs. The pass that gates can then stand in for an
/// activation alone, which has no pass of its own.
AdaptedProjection build_ones(const ProductPlan& product, Device device) {
  const Tensor ones = Tensor::allocate(DType::f32, {product.spec.n});
  std::fill_n(static_cast<float*>(ones.data()), product.spec.n, 1.0F);
  const Tensor zeros = zero_filled(product.update.value().dtype, {product.spec.n, 1});
  return AdaptedProjection(Projection({Scheme{}, {.codes = zeros}}, device, {.bias = ones}));
}

/// A band at a time, since a table may be most of a model.
Tensor build_table(const StoredWeight& table, DType dtype, Device device) {
  Tensor result = allocate_on(device, dtype, {table.spec.n, table.spec.k});
  Runtime& runtime = runtime_of(device);
  const std::shared_ptr<void> stream = runtime.make_stream();
  std::byte* next = bytes_in(result).data();
  table.for_each_band(table.band_rows(), [&](const QuantizedWeight& band) {
    const QuantizedWeight rows = rounded(table, band, {.scheme = {}, .element = dtype});
    runtime.copy(bytes_in(rows.codes()), next, stream.get());
    next += bytes_in(rows.codes()).size();
  });
  runtime.synchronize(stream.get());
  return result;
}

TokenTable build_token_table(const EmbeddingPlan& plan, Device device, const Projection* head) {
  if (plan.is_head && head != nullptr) {
    return {*head, plan.dtype};
  }
  if (plan.is_packed && has_cheap_rows(device)) {
    return {Projection(plan.tokens.read(), device), plan.dtype};
  }
  return TokenTable(build_table(plan.tokens, plan.dtype, device));
}

}  // namespace

AdaptedProjection build_projection(const ProjectionPlan& plan, const WeightSource& source,
                                   Device device) {
  return build_product(plan.products.front(), plan, source, device);
}

FusedProjection build_fused_projection(const ProjectionPlan& plan, const WeightSource& source,
                                       Device device) {
  std::vector<AdaptedProjection> parts;
  parts.reserve(plan.products.size());
  for (const ProductPlan& product : plan.products) {
    parts.push_back(build_product(product, plan, source, device));
  }
  if (plan.product_epilogue() == plan.epilogue) {
    return FusedProjection(std::move(parts));
  }
  if (!plan.epilogue.gated) {
    parts.push_back(build_ones(plan.products.front(), device));
  }
  return FusedProjection(std::move(parts), plan.epilogue.activation);
}

EmbeddingTables build_embedding(const EmbeddingPlan& plan, Device device, const Projection* head) {
  EmbeddingTables tables = {.tokens = build_token_table(plan, device, head)};
  if (plan.positions) {
    tables.positions = build_table(*plan.positions, plan.dtype, device);
  }
  return tables;
}

}  // namespace narrowgauge
