#include <utility>

#include "layers/cache_layer.h"
#include "model/plan.h"

namespace narrowgauge {
namespace {

Matmul::Problem problem_of(const ProductPlan& product, const ProjectionPlan& projection,
                           const DecoderPlan& plan) {
  const InputSide& input = product.input();
  return {
      .rows = {},
      .weight = packed_spec(product.spec, projection.math),
      .input = plan.dtype,
      .norm = projection.norm ? std::optional(projection.norm->norm) : std::nullopt,
      .epilogue = projection.product_epilogue(),
      .output = &projection == &plan.head ? DType::f32 : plan.dtype,
      .math = projection.math,
      .column_map = {.reordered_from =
                         input.groups.empty() ? std::nullopt : std::optional(product.spec.k),
                     .multiplied = !input.multipliers.empty()},
      .static_scale = input.scale.has_value(),
  };
}

ProjectionDescription describe(std::string name, const WeightSpec& spec,
                               const Matmul::Problem& problem, Device device) {
  return {
      .name = std::move(name),
      .out_features = spec.n,
      .in_features = spec.k,
      .scheme = spec.scheme,
      .element = spec.element,
      .bytes = backend_of(device.kind).layout.packed_bytes(problem.weight),
      .explain =
          [problem](std::int64_t rows, const Hardware& hardware) {
            Matmul::Problem call = problem;
            call.rows.count = rows;
            return choose<Matmul>(call, hardware);
          },
  };
}

/// Products that have the same place in their blocks and the same format are counted together.
std::vector<ProjectionDescription> describe_projections(const DecoderPlan& plan) {
  std::vector<ProjectionDescription> descriptions;
  std::vector<const ProductPlan*> examples;
  const auto add = [&](const ProjectionPlan& projection) {
    for (const ProductPlan& product : projection.products) {
      const std::string name(projection.products.size() == 1 ? projection.name : product.name);
      std::size_t index = 0;
      while (index < examples.size() &&
             (descriptions[index].name != name || !same_format(*examples[index], product))) {
        ++index;
      }
      if (index < examples.size()) {
        ++descriptions[index].count;
      } else {
        const Matmul::Problem problem = problem_of(product, projection, plan);
        descriptions.push_back(describe(name, product.spec, problem, plan.device));
        examples.push_back(&product);
      }
    }
  };
  for (const BlockPlan& block : plan.blocks) {
    for (const ProjectionPlan* projection : block.projections()) {
      add(*projection);
    }
  }
  add(plan.head);
  return descriptions;
}

std::int64_t adapter_bytes(const ProjectionPlan& projection, Device device) {
  const WeightLayout& layout = backend_of(device.kind).layout;
  std::int64_t bytes = 0;
  for (const ProductPlan& product : projection.products) {
    if (const std::optional<UpdatePlan>& update = product.update) {
      const WeightSpec down = {
          .scheme = {}, .element = update->dtype, .n = update->rank(), .k = product.spec.k};
      const WeightSpec up = {
          .scheme = {}, .element = update->dtype, .n = product.spec.n, .k = update->rank()};
      bytes += layout.packed_bytes(down) + layout.packed_bytes(up);
    }
  }
  return bytes;
}

std::int64_t adapter_bytes(const DecoderPlan& plan) {
  std::int64_t bytes = adapter_bytes(plan.head, plan.device);
  for (const BlockPlan& block : plan.blocks) {
    for (const ProjectionPlan* projection : block.projections()) {
      bytes += adapter_bytes(*projection, plan.device);
    }
  }
  return bytes;
}

std::int64_t token_table_bytes(const DecoderPlan& plan) {
  const EmbeddingPlan& embedding = plan.embedding;
  const WeightSpec& spec = embedding.tokens.spec;
  if (embedding.is_head) {
    return 0;
  }
  return embedding.is_packed ? backend_of(plan.device.kind).layout.packed_bytes(canonical(spec))
                             : dense_bytes(embedding.dtype, {spec.n, spec.k});
}

}  // namespace

ModelDescription describe(const DecoderPlan& plan) {
  const DecoderConfig& config = plan.config;
  const std::vector<ProjectionDescription> projections = describe_projections(plan);
  std::int64_t packed_bytes = adapter_bytes(plan);
  for (const ProjectionDescription& projection : projections) {
    packed_bytes += projection.count * projection.bytes;
  }

  std::vector<CacheLayer> cache_layers;
  std::int64_t cache_bytes = 0;
  for (const BlockPlan& block : plan.blocks) {
    cache_layers.push_back(block.cache);
    cache_bytes += LayerLayout(block.cache, plan.dtype, {}).token_bytes();
  }

  const bool learns_positions = plan.embedding.positions.has_value();
  const std::int64_t row_bytes = bytes_of(plan.embedding.dtype, config.hidden_size);
  const std::int64_t position_bytes = learns_positions ? config.max_positions * row_bytes : 0;
  return {
      .architecture = std::string(config.family),
      .parameters = plan.parameters,
      .layers = config.layers,
      .hidden_size = config.hidden_size,
      .query_heads = config.heads.query,
      .key_value_heads = config.heads.key_value,
      .head_size = config.heads.size,
      .vocabulary = config.vocabulary,
      .max_context = plan.max_context,
      .stop_tokens = config.stop_tokens,
      .device = plan.device,
      .dtype = plan.dtype,
      .checkpoint_dtype = plan.checkpoint_dtype,
      .projections = projections,
      .weight_bytes = packed_bytes + token_table_bytes(plan) + position_bytes,
      .weight_bytes_per_token = packed_bytes + (learns_positions ? 2 : 1) * row_bytes,
      .cache_layers = cache_layers,
      .cache_bytes_per_token = cache_bytes,
      .checkpoint_cache_codes = plan.checkpoint_cache_codes,
      .device_reason = plan.device_reason,
      .warnings = plan.warnings,
      .unused_tensors = plan.unused_tensors,
  };
}

}  // namespace narrowgauge
