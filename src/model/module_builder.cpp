#include "model/module_builder.h"

#include <algorithm>
#include <utility>

#include "checkpoint/stored_values.h"
#include "checkpoint/tensor_files.h"
#include "core/check.h"
#include "core/parallel.h"
#include "formats/join.h"
#include "formats/numbers.h"
#include "formats/weight_draft.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

QuantizedWeight read_part(const ProductPlan& product, std::size_t part, Device device) {
  return read_share(product.parts[part], product.share(part),
                    {.spec = product.spec, .keeps_codes = product.keeps_codes, .device = device});
}

Tensor read_part_bias(const ProductPlan& product, std::size_t part, const WeightSource& source) {
  return take_columns(source.read_vector(product.biases[part]),
                      product.share(part).output_indices());
}

/// The rows of a gate followed by those of up, in the order that a gated epilogue wants.
Indices interleaved_halves(std::int64_t rows) {
  Indices order(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    order[row] = row / 2 + row % 2 * (rows / 2);
  }
  return order;
}

QuantizedWeight interleaved(const QuantizedWeight& halves) {
  return with_rows(halves, interleaved_halves(halves.out_features()));
}

QuantizedWeight read_weight(const ProductPlan& product, bool gated, Device device) {
  std::vector<QuantizedWeight> parts;
  parts.reserve(product.parts.size());
  for (std::size_t part = 0; part < product.parts.size(); ++part) {
    parts.push_back(read_part(product, part, device));
  }
  if (!gated) {
    return join(parts);
  }
  if (parts.size() == 2) {
    return interleave(parts[0], parts[1]);
  }
  return interleaved(parts.front());
}

Tensor read_bias(const ProductPlan& product, bool gated, const WeightSource& source) {
  const Tensor stacked = Tensor::allocate(DType::f32, {product.spec.n});
  std::byte* next = bytes_in(stacked).data();
  for (std::size_t part = 0; part < product.biases.size(); ++part) {
    const Tensor bias = read_part_bias(product, part, source);
    next = std::ranges::copy(bytes_in(bias), next).out;
  }
  return gated ? take_columns(stacked, interleaved_halves(product.spec.n)) : stacked;
}

void keep_share(AdapterPart& part, const ModuleShare& share) {
  const Indices outputs = share.output_indices();
  part.a = part.a.slice(1, share.inputs.first, share.inputs.end());
  part.b = take_rows(part.b, outputs);
  if (part.magnitudes) {
    part.magnitudes = take_columns(*part.magnitudes, outputs);
  }
}

/// Returns what `use` makes of an adapter's weights.
template <class Use>
auto with_adapter(const UpdatePlan& plan, const Projection& base, const Use& use) {
  const auto load = [](const StoredTensor& stored) { return load_finite(stored, stored.shape); };
  std::vector<AdapterPart> parts;
  parts.reserve(plan.parts.size());
  for (const auto& [lora, first_output, share] : plan.parts) {
    parts.push_back(
        {.a = load(lora.a),
         .b = load(lora.b),
         .scale = lora.scale,
         .magnitudes = lora.magnitudes ? std::optional(load(*lora.magnitudes)) : std::nullopt,
         .first_output = first_output});
    if (share) {
      keep_share(parts.back(), *share);
    }
  }
  try {
    return use(stack_parts(base, parts));
  } catch (const InvalidArgument& error) {
    // Types and shapes are known to be good, so some value overflows.
    throw CheckpointError(concat(locate(plan.parts.front().lora.a), ": ", error.what()));
  }
}

LowRankUpdate build_update(const UpdatePlan& plan, const Projection& base) {
  return with_adapter(plan, base, [&](const AdapterWeights& adapter) {
    return LowRankUpdate(base, adapter, plan.dtype);
  });
}

/// In fp32: gains ⊙ floats + up down.
Tensor merged(const Tensor& floats, const AdapterWeights& adapter) {
  Tensor result = convert(floats, DType::f32);
  const std::int64_t columns = columns_of(result);
  const std::span<const float> down = floats_in(adapter.down);
  parallel_for({.items = rows_of(result), .item_cost = std::ssize(down)}, [&](std::int64_t row) {
    const float gain = adapter.gains ? floats_in(*adapter.gains)[row] : 1;
    const std::vector<float> up = load_row(adapter.up, row);
    const std::span values = floats_in(result).subspan(row * columns, columns);
    std::ranges::transform(values, values.begin(), [gain](float value) { return gain * value; });
    for (std::int64_t rank = 0; rank < std::ssize(up); ++rank) {
      for (std::int64_t column = 0; column < columns; ++column) {
        values[column] += up[rank] * down[rank * columns + column];
      }
    }
  });
  return result;
}

AdaptedProjection build_product(const ProductPlan& product, const ProjectionPlan& plan,
                                const WeightSource& source, Device device) {
  ProjectionOptions options = {
      .epilogue = plan.product_epilogue(),
      .math = plan.math,
      .limits = product.input().limits,
      .release = [&](const Tensor& rows) { product.parts.front().release(rows); },
      .split = plan.split};
  if (plan.norm) {
    options.norm = read_norm(*plan.norm, source);
  }
  if (!product.biases.empty()) {
    options.bias = read_bias(product, options.epilogue.gated, source);
  }
  const Projection base(read_weight(product, options.epilogue.gated, device), device, options);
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
Tensor build_table(const StoredWeight& table, const WeightPart& part, DType dtype, Device device) {
  Tensor result = allocate_on(device, dtype, {part.outputs.count, table.spec.k});
  Runtime& runtime = runtime_of(device);
  const std::shared_ptr<void> stream = runtime.make_stream();
  std::byte* next = bytes_in(result).data();
  const auto append = [&](const QuantizedWeight& band) {
    const QuantizedWeight rows = rounded(table, band, {.scheme = {}, .element = dtype});
    runtime.copy(bytes_in(rows.codes()), next, stream.get());
    next += bytes_in(rows.codes()).size();
  };
  table.for_each_band(table.band_rows(), append, part);
  runtime.synchronize(stream.get());
  return result;
}

TokenTable build_token_table(const EmbeddingPlan& plan, Device device, const Projection* head) {
  if (plan.is_head && head != nullptr) {
    return {*head, plan.dtype};
  }
  const WeightPart own = {.outputs = plan.own_tokens, .inputs = {.count = plan.tokens.spec.k}};
  if (plan.is_packed && has_cheap_rows(device)) {
    return {Projection(plan.tokens.read_part(own), device), plan.dtype};
  }
  return TokenTable(build_table(plan.tokens, own, plan.dtype, device));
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

ExpertWeight read_module(const ProjectionPlan& plan, std::size_t module, const WeightSource& source,
                         const ModuleUse& use) {
  auto product = plan.products.begin();
  for (; module >= product->parts.size(); ++product) {
    module -= product->parts.size();
  }
  ExpertWeight read = {.weight = read_part(*product, module, use.device)};
  if (!product->biases.empty()) {
    read.bias = read_part_bias(*product, module, source);
  }
  if (use.interleaves) {
    read.weight = interleaved(read.weight);
  }
  if (use.interleaves && read.bias) {
    read.bias = take_columns(*read.bias, interleaved_halves(read.weight.out_features()));
  }
  return read;
}

ExpertWeight read_merged(const ProjectionPlan& plan, const WeightSource& source) {
  ExpertWeight read = read_module(plan, 0, source);
  if (const std::optional<UpdatePlan>& update = plan.products.front().update) {
    const Projection base(read.weight, Device::cpu());
    read.weight = with_adapter(*update, base, [&](const AdapterWeights& adapter) {
      return quantize(convert(merged(read.weight.codes(), adapter), update->dtype), Scheme{});
    });
  }
  return read;
}

EmbeddingTables build_embedding(const EmbeddingPlan& plan, Device device, const Projection* head) {
  EmbeddingTables tables = {.tokens = build_token_table(plan, device, head)};
  if (plan.positions) {
    tables.positions =
        build_table(*plan.positions, WeightPart::whole(plan.positions->spec), plan.dtype, device);
  }
  return tables;
}

}  // namespace narrowgauge
