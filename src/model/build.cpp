#include "model/build.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "core/parallel.h"
#include "model/module_builder.h"

namespace narrowgauge {
namespace {

std::vector<std::int64_t> distinct_blocks(const std::vector<BlockPlan>& blocks) {
  std::vector<std::int64_t> distinct;
  for (std::int64_t index = 0; index < std::ssize(blocks); ++index) {
    const auto is_alike = [&](std::int64_t other) {
      return blocks[index].attention == blocks[other].attention &&
             blocks[index].cache.key_scales.empty() == blocks[other].cache.key_scales.empty() &&
             std::ranges::equal(blocks[index].projections(), blocks[other].projections(),
                                [](const auto* a, const auto* b) { return same_format(*a, *b); });
    };
    if (std::ranges::none_of(distinct, is_alike)) {
      distinct.push_back(index);
    }
  }
  return distinct;
}

std::vector<std::int64_t> rope_switches(const std::vector<BlockPlan>& blocks) {
  std::set<std::int64_t> lengths;
  for (const BlockPlan& block : blocks) {
    const std::optional<Rope>& rope = block.attention.rope;
    if (const auto* rule = rope ? std::get_if<Rope::LongRope>(&rope->scaling) : nullptr) {
      lengths.insert(rule->original_context);
    }
  }
  return {lengths.begin(), lengths.end()};
}

std::int64_t steady_rope_length(const std::vector<BlockPlan>& blocks) {
  std::int64_t length = INT64_MAX;
  for (const BlockPlan& block : blocks) {
    const std::optional<Rope>& rope = block.attention.rope;
    if (const auto* rule = rope ? std::get_if<Rope::Dynamic>(&rope->scaling) : nullptr) {
      length = std::min(length, rule->original_context);
    }
  }
  return length;
}

AttentionOptions read_attention(const BlockPlan& plan, const WeightSource& source) {
  const DecoderAttentionSpec& spec = plan.attention;
  AttentionOptions options = {.heads = spec.heads,
                              .rope = spec.rope,
                              .score = {.scale = spec.scale, .softcap = spec.softcap}};
  if (spec.window) {
    options.mask.window = Window{.keys = *spec.window};
  }
  if (plan.query_norm && plan.key_norm) {
    options.norm = {.norm = {.epsilon = plan.query_norm->norm.epsilon},
                    .query = {.weight = read_norm(*plan.query_norm, source).weight},
                    .key = {.weight = read_norm(*plan.key_norm, source).weight}};
  }
  return options;
}

}  // namespace

EmbeddingTables build_embedding(const DecoderPlan& plan, Device device, const Projection* head) {
  EmbeddingTables tables = build_embedding(plan.embedding, device, head);
  tables.scale = plan.config.embedding_scale;
  return tables;
}

DecoderBlock build_block(const BlockPlan& plan, const WeightSource& source, Device device) {
  const auto build_last = [&](const ProjectionPlan& projection,
                              const std::optional<NormPlan>& norm) {
    return ResidualProjection(build_projection(projection, source, device),
                              norm ? std::optional(read_norm(*norm, source)) : std::nullopt);
  };
  return {
      .attention = {build_fused_projection(plan.qkv, source, device),
                    build_last(plan.output, plan.output_norm), read_attention(plan, source)},
      .mlp = {build_fused_projection(plan.up, source, device),
              build_last(plan.down, plan.down_norm)},
  };
}

Model build_model(const DecoderPlan& plan, const WeightSource& source, const LoadOptions& options) {
  // Finds out that the device is absent before any work is done for it.
  std::ignore = runtime_of(plan.device);
  const ScopedThreads threads(options.threads);
  const std::int64_t parts = std::ssize(plan.blocks) + 2;
  std::int64_t built = 0;
  const auto report_part = [&] {
    if (options.progress) {
      options.progress(++built, parts);
    }
  };

  // The largest tensors go first, so that their temporary copies do not add to the peak.
  AdaptedProjection head = build_projection(plan.head, source, plan.device);
  report_part();
  EmbeddingTables embedding = build_embedding(plan, plan.device, &head.base());
  report_part();

  std::vector<DecoderBlock> blocks;
  for (const BlockPlan& block : plan.blocks) {
    if (source.repeats_blocks() && !blocks.empty() && block.attention == plan.blocks[0].attention) {
      blocks.push_back({blocks[0].attention.clone(), blocks[0].mlp.clone()});
    } else {
      blocks.push_back(build_block(block, source, plan.device));
    }
    report_part();
  }

  return Model(std::make_shared<const Model::Impl>(Model::Impl{
      .description = describe(plan),
      .embedding = std::move(embedding),
      .blocks = std::move(blocks),
      .distinct_blocks = distinct_blocks(plan.blocks),
      .head = std::move(head),
      .rope_switches = rope_switches(plan.blocks),
      .steady_rope_length = steady_rope_length(plan.blocks),
  }));
}

}  // namespace narrowgauge
