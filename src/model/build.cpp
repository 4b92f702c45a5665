#include "model/build.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "core/parallel.h"
#include "model/block_builder.h"
#include "model/module_builder.h"

namespace narrowgauge {
namespace {

/// The first of the blocks at `indices` that runs the same kernels as `block`.
std::optional<std::int64_t> find_alike(const BlockPlan& block, const std::vector<BlockPlan>& blocks,
                                       const std::vector<std::int64_t>& indices) {
  const auto found = std::ranges::find_if(
      indices, [&](std::int64_t other) { return same_format(block, blocks[other]); });
  return found != indices.end() ? std::optional(*found) : std::nullopt;
}

DecoderBlock clone(const DecoderBlock& block) {
  return {.attention = std::visit([](const auto& layer) { return BlockAttention(layer.clone()); },
                                  block.attention),
          .mlp = std::visit([](const auto& layer) { return BlockMlp(layer.clone()); }, block.mlp)};
}

std::vector<std::int64_t> rope_switches(const std::vector<BlockPlan>& blocks) {
  std::set<std::int64_t> lengths;
  for (const BlockPlan& block : blocks) {
    const std::optional<Rope>& rope = block.attention.spec.rope;
    if (const auto* rule = rope ? std::get_if<Rope::LongRope>(&rope->scaling) : nullptr) {
      lengths.insert(rule->original_context);
    }
  }
  return {lengths.begin(), lengths.end()};
}

std::int64_t steady_rope_length(const std::vector<BlockPlan>& blocks) {
  std::int64_t length = INT64_MAX;
  for (const BlockPlan& block : blocks) {
    const std::optional<Rope>& rope = block.attention.spec.rope;
    if (const auto* rule = rope ? std::get_if<Rope::Dynamic>(&rope->scaling) : nullptr) {
      length = std::min(length, rule->original_context);
    }
  }
  return length;
}

}  // namespace

EmbeddingTables build_embedding(const DecoderPlan& plan, Device device, const Projection* head) {
  EmbeddingTables tables = build_embedding(plan.embedding, device, head);
  tables.scale = plan.config.embedding_scale;
  return tables;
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
  std::vector<std::int64_t> distinct_blocks;
  for (const BlockPlan& block : plan.blocks) {
    const std::optional<std::int64_t> alike = find_alike(block, plan.blocks, distinct_blocks);
    if (!alike) {
      distinct_blocks.push_back(std::ssize(blocks));
    }
    blocks.push_back(alike && source.repeats_blocks() ? clone(blocks[*alike])
                                                      : build_block(block, source, plan.device));
    report_part();
  }

  return Model(std::make_shared<const Model::Impl>(Model::Impl{
      .description = describe(plan),
      .embedding = std::move(embedding),
      .blocks = std::move(blocks),
      .distinct_blocks = std::move(distinct_blocks),
      .head = std::move(head),
      .rope_switches = rope_switches(plan.blocks),
      .steady_rope_length = steady_rope_length(plan.blocks),
      .ranks = plan.ranks,
      .parallel = options.parallel,
  }));
}

}  // namespace narrowgauge
