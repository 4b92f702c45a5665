#include <algorithm>

#include "layers/cache_layer.h"
#include "model/plan.h"
#include "model/product_census.h"

namespace narrowgauge {
namespace {

std::int64_t adapter_bytes(const ProjectionPlan& projection, Device device) {
  const WeightLayout& layout = backend_of(device.kind).layout;
  std::int64_t bytes = 0;
  for (const ProductPlan& product : projection.products) {
    if (const std::optional<UpdatePlan>& update = product.update; update && !update->merges) {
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
  WeightSpec spec = embedding.tokens.spec;
  spec.n = embedding.own_tokens.count;
  if (embedding.is_head) {
    return 0;
  }
  return embedding.is_packed ? backend_of(plan.device.kind).layout.packed_bytes(canonical(spec))
                             : dense_bytes(embedding.dtype, {spec.n, spec.k});
}

}  // namespace

ModelDescription describe(const DecoderPlan& plan) {
  const DecoderConfig& config = plan.config;
  const auto [projections, idle_bytes] = count_products(plan);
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

  const bool has_experts = config.mixture && std::ranges::count(config.mixture->in_layer, true) > 0;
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
      .experts = has_experts ? config.mixture->experts : 0,
      .experts_per_token = has_experts ? config.mixture->routing.top_k : 0,
      .vocabulary = config.vocabulary,
      .max_context = plan.max_context,
      .stop_tokens = config.stop_tokens,
      .device = plan.device,
      .dtype = plan.dtype,
      .checkpoint_dtype = plan.checkpoint_dtype,
      .projections = projections,
      .weight_bytes = packed_bytes + token_table_bytes(plan) + position_bytes,
      .weight_bytes_per_token = packed_bytes - idle_bytes + (learns_positions ? 2 : 1) * row_bytes,
      .cache_layers = cache_layers,
      .cache_bytes_per_token = cache_bytes,
      .checkpoint_cache_codes = plan.checkpoint_cache_codes,
      .device_reason = plan.device_reason,
      .warnings = plan.warnings,
      .unused_tensors = plan.unused_tensors,
  };
}

}  // namespace narrowgauge
