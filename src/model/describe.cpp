#include <algorithm>

#include "model/plan.h"

namespace narrowgauge {
namespace {

ProjectionDescription describe(const ProjectionPlan& projection, const DecoderPlan& plan) {
  const WeightSpec& spec = projection.spec;
  const Matmul::Problem problem = {
      .rows = {},
      .weight = packed_spec(spec, projection.math),
      .input = plan.dtype,
      .norm = projection.norm ? std::optional(projection.norm->norm) : std::nullopt,
      .epilogue = projection.epilogue,
      .output = &projection == &plan.head ? DType::f32 : plan.dtype,
      .math = projection.math,
  };
  return {
      .name = std::string(projection.name),
      .out_features = spec.n,
      .in_features = spec.k,
      .scheme = spec.scheme,
      .element = spec.element,
      .bytes = backend_of(plan.device.kind).layout.packed_bytes(problem.weight),
      .explain =
          [problem](std::int64_t rows, const Hardware& hardware) {
            Matmul::Problem call = problem;
            call.rows.count = rows;
            return choose<Matmul>(call, hardware);
          },
  };
}

/// Projections that have the same place in their blocks and the same format are counted together.
std::vector<ProjectionDescription> describe_projections(const DecoderPlan& plan) {
  std::vector<ProjectionDescription> descriptions;
  for (const BlockPlan& block : plan.blocks) {
    for (const ProjectionPlan* projection : block.projections()) {
      const auto alike = std::ranges::find_if(descriptions, [&](const auto& description) {
        return description.name == projection->name &&
               description.scheme == projection->spec.scheme &&
               description.element == projection->spec.element;
      });
      if (alike != descriptions.end()) {
        ++alike->count;
      } else {
        descriptions.push_back(describe(*projection, plan));
      }
    }
  }
  descriptions.push_back(describe(plan.head, plan));
  return descriptions;
}

}  // namespace

ModelDescription describe(const DecoderPlan& plan) {
  const DecoderConfig& config = plan.config;
  const std::vector<ProjectionDescription> projections = describe_projections(plan);
  std::int64_t packed_bytes = 0;
  for (const ProjectionDescription& projection : projections) {
    packed_bytes += projection.count * projection.bytes;
  }

  const bool learns_positions = plan.embedding.positions.has_value();
  const std::int64_t row_bytes = bytes_of(plan.embedding.dtype, config.hidden_size);
  const std::int64_t table_rows = config.vocabulary + (learns_positions ? config.max_positions : 0);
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
      .weight_bytes = packed_bytes + table_rows * row_bytes,
      .weight_bytes_per_token = packed_bytes + (learns_positions ? 2 : 1) * row_bytes,
      .cache_bytes_per_token = plan.cache_layout().bytes_per_token(),
      .device_reason = plan.device_reason,
      .warnings = plan.warnings,
  };
}

}  // namespace narrowgauge
