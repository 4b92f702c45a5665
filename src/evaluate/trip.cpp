#include "evaluate/trip.h"

#include <algorithm>
#include <span>

#include "model/adapter_plan.h"
#include "model/block_builder.h"
#include "model/module_builder.h"

namespace narrowgauge {
namespace {

/// In one model's logits at a time.
constexpr std::int64_t kLogitElements = std::int64_t{1} << 24;

/// One of a block's two halves.
struct Layer {
  Sweep::Visit run;
  CacheLayer cache = {};
};

/// The halves refer to the block.
std::vector<Layer> layers_of(const DecoderBlock& block, const BlockPlan& plan) {
  return {{.run = [&](const Pass& pass) { pass.run(block.attention, 0); }, .cache = plan.cache},
          {.run = [&](const Pass& pass) { pass.run(block.mlp); }}};
}

/// The rows that have a next token to predict, a bounded number at a time.
std::vector<Sweep::Span> predicting_spans(const TokenSequences& sequences,
                                          std::int64_t vocabulary) {
  const std::int64_t most = ceil_div(kLogitElements, vocabulary);
  std::vector<Sweep::Span> spans;
  for (std::int64_t sequence = 0; sequence < std::ssize(sequences); ++sequence) {
    const std::int64_t rows = std::ssize(sequences[sequence]) - 1;
    for (std::int64_t first = 0; first < rows; first += most) {
      spans.push_back(
          {.sequence = sequence, .first = first, .tokens = std::min(most, rows - first)});
    }
  }
  return spans;
}

AdaptedProjection build_head(const PlannedModel& model) {
  return build_projection(model.plan().head, model.source(), model.plan().device);
}

class Trip {
 public:
  Trip(Context& context, const TokenSequences& sequences, const PlannedModel* reference,
       const std::function<void()>& on_step)
      : context_(context), sequences_(sequences), reference_(reference), on_step_(on_step) {}

  /// The reference goes through its blocks once for all.
  void score(std::vector<Tally>& tallies) const {
    std::optional<Sweep> expected;
    if (reference_ != nullptr) {
      expected.emplace(run_blocks(*reference_));
    }
    for (Tally& tally : tallies) {
      run_heads(run_blocks(*tally.model), expected ? &*expected : nullptr, tally);
    }
  }

  /// The two models go in step. A third set of states gets the reference's before each layer.
  void score_by_layer(Tally& tally) const {
    const PlannedModel& model = *tally.model;
    Sweep expected(reference_->plan(), context_, sequences_);
    Sweep actual(model.plan(), context_, sequences_);
    Sweep probe(model.plan(), context_, sequences_);
    auto found = tally.layers.begin();
    const auto compare = [&] {
      for (std::int64_t sequence = 0; sequence < std::ssize(sequences_); ++sequence) {
        const Tensor wanted = expected.read_hidden(sequence);
        found->own.add(probe.read_hidden(sequence), wanted);
        found->accumulated.add(actual.read_hidden(sequence), wanted);
      }
      context_.copy(expected.states(), probe.states());
      ++found;
    };

    compare();
    for (std::int64_t index = 0; index < model.blocks(); ++index) {
      const BlockPlan& own_plan = model.plan().blocks[index];
      const BlockPlan& other_plan = reference_->plan().blocks[index];
      const DecoderBlock own_block = build_block(own_plan, model.source(), context_.device());
      const DecoderBlock other_block =
          build_block(other_plan, reference_->source(), context_.device());
      const std::vector<Layer> own = layers_of(own_block, own_plan);
      const std::vector<Layer> other = layers_of(other_block, other_plan);
      for (std::size_t half = 0; half < own.size(); ++half) {
        expected.advance(other[half].run, other[half].cache);
        actual.advance(own[half].run, own[half].cache);
        probe.advance(own[half].run, own[half].cache);
        compare();
        on_step_();
      }
    }
    run_heads(actual, &expected, tally);
  }

 private:
  [[nodiscard]] Sweep run_blocks(const PlannedModel& model) const {
    Sweep sweep(model.plan(), context_, sequences_);
    for (const BlockPlan& block : model.plan().blocks) {
      sweep.run_block(block, model.source());
      on_step_();
    }
    return sweep;
  }

  void run_heads(const Sweep& actual, const Sweep* expected, Tally& tally) const {
    const AdaptedProjection head = build_head(*tally.model);
    const std::optional<AdaptedProjection> reference_head =
        expected != nullptr ? std::optional(build_head(*reference_)) : std::nullopt;
    const std::int64_t vocabulary = tally.model->plan().config.vocabulary;
    for (const Sweep::Span& span : predicting_spans(sequences_, vocabulary)) {
      const auto targets =
          std::span(sequences_[span.sequence]).subspan(span.first + 1, span.tokens);
      const Tensor logits = actual.read_logits(head, span);
      if (!reference_head) {
        tally.scores.add(targets, logits);
        continue;
      }
      const Tensor reference_logits = expected->read_logits(*reference_head, span);
      tally.scores.add(targets, logits, reference_logits);
      if (!tally.layers.empty()) {
        tally.layers.back().own.add(expected->read_logits(head, span), reference_logits);
        tally.layers.back().accumulated.add(logits, reference_logits);
      }
    }
    on_step_();
  }

  Context& context_;
  const TokenSequences& sequences_;
  const PlannedModel* reference_;
  const std::function<void()>& on_step_;
};

}  // namespace

PlannedModel::PlannedModel(const Subject& subject)
    : PlannedModel(subject, read_decoder_config(read_config(subject.folder))) {}

PlannedModel::PlannedModel(const Subject& subject, const DecoderConfig& config)
    : source_(open_checkpoint(subject.folder, config, subject.options)),
      plan_(plan_decoder(config, source_, subject.options)) {}

void make_trip(Context& context, const TokenSequences& sequences, const PlannedModel* reference,
               std::vector<Tally>& tallies, const std::function<void()>& on_step) {
  const Trip trip(context, sequences, reference, on_step);
  if (tallies.front().layers.empty()) {
    trip.score(tallies);
    return;
  }
  for (Tally& tally : tallies) {
    trip.score_by_layer(tally);
  }
}

}  // namespace narrowgauge
