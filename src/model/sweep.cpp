#include "model/sweep.h"

#include <algorithm>
#include <span>
#include <utility>

#include "formats/numbers.h"
#include "model/block_builder.h"
#include "model/build.h"

namespace narrowgauge {
namespace {

std::vector<std::int64_t> checked_first_rows(const ModelDescription& model,
                                             const TokenSequences& sequences) {
  std::vector<std::int64_t> first_rows = {0};
  for (const std::vector<std::int32_t>& tokens : sequences) {
    check_tokens("text", model, tokens);
    first_rows.push_back(first_rows.back() + std::ssize(tokens));
  }
  return first_rows;
}

std::int64_t padded_columns(const ModelDescription& model) {
  return aligned_row_bytes(model.dtype, model.hidden_size) / bytes_of(model.dtype, 1);
}

}  // namespace

Sweep::Sweep(const DecoderPlan& plan, Context& context, TokenSequences sequences)
    : model_(describe(plan)),
      context_(context),
      sequences_(std::move(sequences)),
      first_rows_(checked_first_rows(model_, sequences_)),
      states_(context.allocate(model_.dtype, {tokens(), padded_columns(model_)})) {
  check_context("sweep", model_, context);
  const EmbeddingTables embedding = build_embedding(plan, plan.device);
  advance([&](const Pass& pass) { pass.embed(embedding); });
}

void Sweep::run_block(const BlockPlan& block, const WeightSource& source) {
  const DecoderBlock layers = build_block(block, source, model_.device);
  const auto run = [&](const Pass& pass) {
    pass.run(layers.attention, 0);
    pass.run(layers.mlp);
  };
  advance(run, block.cache);
}

void Sweep::advance(const Visit& visit, const CacheLayer& cache) {
  for_each_pass(cache, [&](const Pass& pass, const Tensor& rows) {
    visit(pass);
    context_.copy(pass.padded_hidden(), rows);
  });
}

void Sweep::rehearse(const Visit& visit, const CacheLayer& cache) const {
  for_each_pass(cache, [&](const Pass& pass, const Tensor& /*rows*/) { visit(pass); });
}

Activations Sweep::hidden() const {
  return {.values = as_matrix(states_, "hidden states"), .rows = tokens(), .dtype = model_.dtype};
}

Tensor Sweep::read_hidden(std::int64_t sequence) const {
  const Tensor rows = states_.slice(0, first_rows_.at(sequence), first_rows_.at(sequence + 1));
  const Tensor padded = Tensor::allocate(rows.dtype(), rows.shape());
  context_.copy(rows, padded);
  return convert(padded.slice(1, 0, model_.hidden_size), DType::f32);
}

Tensor Sweep::read_logits(const AdaptedProjection& head, const Span& span) const {
  Tensor logits = context_.allocate(DType::f32, {span.tokens, model_.vocabulary});
  Matrix unwritten = as_matrix(logits, "the logits");
  KvCache cache = make_cache({}, span.tokens);
  for_each_pass(span, cache, [&](const Pass& pass, const Tensor& /*rows*/) {
    pass.run_head(head, LogitRows::all, unwritten);
    unwritten.data = unwritten.row(pass.tokens());
  });
  context_.synchronize();
  return logits.device().is_host() ? logits : transfer(logits, Device::cpu());
}

Sweep::Span Sweep::whole(std::int64_t sequence) const {
  return {.sequence = sequence, .tokens = std::ssize(sequences_.at(sequence))};
}

KvCache Sweep::make_cache(const CacheLayer& layer, std::int64_t tokens) const {
  return {
      model_.device,
      model_.dtype,
      {layer},
      {.tokens = std::max<std::int64_t>(tokens, 1), .batch_tokens = chunk_tokens(model_.device)}};
}

void Sweep::for_each_pass(const Span& span, KvCache& cache, const VisitRows& visit) const {
  const std::span tokens = std::span(sequences_[span.sequence]).subspan(span.first, span.tokens);
  std::int64_t row = first_rows_[span.sequence] + span.first;
  const auto start = [&](const Pass& pass) {
    const Tensor rows = states_.slice(0, row, row + pass.tokens());
    context_.copy(rows, pass.padded_hidden());
    visit(pass, rows);
    row += pass.tokens();
  };
  Pass::for_each(model_, context_, {.sequences = {{.tokens = tokens}}}, cache.impl(), start);
  cache.release(0);
}

void Sweep::for_each_pass(const CacheLayer& layer, const VisitRows& visit) const {
  std::int64_t longest = 0;
  for (const std::vector<std::int32_t>& tokens : sequences_) {
    longest = std::max(longest, std::ssize(tokens));
  }
  KvCache cache = make_cache(layer, longest);
  for (std::int64_t sequence = 0; sequence < std::ssize(sequences_); ++sequence) {
    for_each_pass(whole(sequence), cache, visit);
  }
  // The cache, and usually the layers, are about to go.
  context_.synchronize();
}

}  // namespace narrowgauge
