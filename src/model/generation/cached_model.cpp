#include "model/generation/cached_model.h"

#include <utility>

#include "model/model_impl.h"

namespace narrowgauge {
namespace {

std::int64_t max_rows(const CachedModel::Workload& workload) {
  return workload.steps.logits == LogitRows::all ? workload.steps.tokens : workload.cache.sequences;
}

}  // namespace

CachedModel::CachedModel(Model model, Context& context, const Workload& workload,
                         Preparation& preparation)
    : model_(std::move(model)),
      context_(context),
      cache_(model_.make_cache(workload.cache)),
      logits_(context.allocate(DType::f32, {max_rows(workload), description().vocabulary})) {
  prepare_prompts(model_.impl(), preparation, cache_, batch_of(workload.prompts));
  prepare_steps(model_.impl(), preparation, cache_, workload.steps);
}

std::span<const std::int32_t> CachedModel::unread(const Reading& reading) const {
  const std::int64_t rotated_for = cache_.impl().ledger().rope_length(reading.sequence);
  if (model_.impl().rope_switch_between(rotated_for, std::ssize(reading.text))) {
    return reading.text;
  }
  return reading.text.subspan(cache_.length(reading.sequence));
}

bool CachedModel::rotates_alike(std::int64_t shorter, std::int64_t longer) const {
  const Model::Impl& model = model_.impl();
  return longer <= model.steady_rope_length && !model.rope_switch_between(shorter, longer);
}

Tensor CachedModel::read(std::span<const Reading> readings, LogitRows wanted) {
  Batch batch = batch_of(readings);
  batch.logits = wanted;
  std::int64_t rows = 0;
  for (std::size_t index = 0; index < readings.size(); ++index) {
    const std::int64_t count = std::ssize(batch.sequences[index].tokens);
    cache_.truncate(readings[index].sequence, std::ssize(readings[index].text) - count);
    rows += wanted == LogitRows::all ? count : 1;
  }
  Tensor logits = logits_.slice(0, 0, rows);
  run_step(model_.impl(), context_, {.batch = batch, .cache = cache_, .logits = logits}, &replays_);
  return logits;
}

Batch CachedModel::batch_of(std::span<const Reading> readings) const {
  Batch batch;
  for (const Reading& reading : readings) {
    batch.sequences.push_back({.index = reading.sequence, .tokens = unread(reading)});
  }
  return batch;
}

}  // namespace narrowgauge
