#include "model/build.h"

#include <omp.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "model/module_builder.h"

namespace narrowgauge {
namespace {

/// Sets the calling thread's OpenMP team size while it lives; 0 leaves it alone.
class ScopedThreads {
 public:
  explicit ScopedThreads(int threads) { omp_set_num_threads(threads > 0 ? threads : previous_); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

std::vector<std::size_t> distinct_blocks(const std::vector<BlockPlan>& blocks) {
  std::vector<std::size_t> distinct;
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const auto has_same_formats = [&](std::size_t other) {
      return std::ranges::equal(blocks[index].projections(), blocks[other].projections(),
                                [](const auto* a, const auto* b) { return same_format(*a, *b); });
    };
    if (std::ranges::none_of(distinct, has_same_formats)) {
      distinct.push_back(index);
    }
  }
  return distinct;
}

}  // namespace

DecoderBlock build_block(const BlockPlan& plan, const WeightSource& source, Device device) {
  return {
      .attention = {build_fused_projection(plan.qkv, source, device),
                    build_projection(plan.output, source, device), plan.attention},
      .mlp = {build_fused_projection(plan.up, source, device),
              build_projection(plan.down, source, device)},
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
  Projection head = build_projection(plan.head, source, plan.device);
  report_part();
  EmbeddingTables embedding = build_embedding(plan.embedding, source, plan.device);
  report_part();

  std::vector<DecoderBlock> blocks;
  for (const BlockPlan& block : plan.blocks) {
    if (source.repeats_blocks() && !blocks.empty()) {
      blocks.push_back({blocks[0].attention.clone(), blocks[0].mlp.clone()});
    } else {
      blocks.push_back(build_block(block, source, plan.device));
    }
    report_part();
  }

  return Model(std::make_shared<const Model::Impl>(Model::Impl{
      .description = describe(plan),
      .cache_layout = plan.cache_layout(),
      .embedding = std::move(embedding),
      .blocks = std::move(blocks),
      .distinct_blocks = distinct_blocks(plan.blocks),
      .head = std::move(head),
  }));
}

}  // namespace narrowgauge
