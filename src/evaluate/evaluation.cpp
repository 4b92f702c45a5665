#include "evaluate/evaluation.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "core/check.h"
#include "core/parallel.h"
#include "evaluate/trip.h"
#include "model/default_device.h"

namespace narrowgauge {
namespace {

/// A trip keeps up to so many copies of the hidden states.
constexpr std::int64_t kSweeps = 3;

/// Runs of whole sequences, of up to so many tokens unless one alone has more.
std::vector<TokenSequences> split(const TokenSequences& sequences, std::int64_t most) {
  std::vector<TokenSequences> trips;
  std::int64_t tokens = 0;
  for (const std::vector<std::int32_t>& sequence : sequences) {
    if (sequence.size() < 2) {
      continue;
    }
    if (trips.empty() || tokens + std::ssize(sequence) > most) {
      trips.emplace_back();
      tokens = 0;
    }
    trips.back().push_back(sequence);
    tokens += std::ssize(sequence);
  }
  return trips;
}

std::string layer_name(std::int64_t index, std::int64_t count) {
  if (index == 0 || index == count - 1) {
    return index == 0 ? "embedding" : "head";
  }
  return concat("block ", (index - 1) / 2, index % 2 == 1 ? " attention" : " mlp");
}

Quality quality_of(const Tally& tally) {
  Quality quality = {.tokens = tally.scores.tokens(),
                     .perplexity = tally.scores.perplexity(),
                     .agreement = tally.scores.agreement()};
  for (const Tally::Layer& layer : tally.layers) {
    const std::string name = layer_name(std::ssize(quality.layers), std::ssize(tally.layers));
    quality.layers.push_back(
        {.name = name, .own = layer.own.mean(), .accumulated = layer.accumulated.mean()});
  }
  return quality;
}

void check_alike(const PlannedModel& model, const PlannedModel* reference) {
  require(reference != nullptr, "eval: errors by layer need a reference");
  const std::int64_t width = model.plan().config.hidden_size;
  const std::int64_t reference_width = reference->plan().config.hidden_size;
  require(model.blocks() == reference->blocks() && width == reference_width,
          "eval: errors by layer need models of one shape, but this has ", model.blocks(),
          " blocks of width ", width, ", and the reference ", reference->blocks(), " of ",
          reference_width);
}

}  // namespace

Evaluation::Evaluation(const std::vector<Subject>& models,
                       const std::optional<Subject>& reference) {
  require(!models.empty(), "eval: there is no model");
  const LoadOptions& first = models.front().options;
  const Device device = first.device ? *first.device : first_gpu_or_cpu();
  std::ignore = runtime_of(device);
  threads_ = first.threads;
  const auto plan = [&](Subject subject) {
    subject.options.device = device;
    if (!models_.empty()) {
      subject.options.dtype = models_.front()->plan().dtype;
    }
    return std::make_unique<const PlannedModel>(subject);
  };
  for (const Subject& model : models) {
    models_.push_back(plan(model));
  }
  if (!reference) {
    return;
  }
  reference_ = plan(*reference);
  const std::int64_t vocabulary = reference_->plan().config.vocabulary;
  for (const auto& model : models_) {
    require(model->plan().config.vocabulary == vocabulary,
            "eval: a model and its reference need one vocabulary, but they have ",
            model->plan().config.vocabulary, " and ", vocabulary, " tokens");
  }
}

Evaluation::~Evaluation() = default;

std::vector<ModelDescription> Evaluation::descriptions() const {
  std::vector<ModelDescription> descriptions;
  descriptions.reserve(models_.size() + 1);
  for (const auto& model : models_) {
    descriptions.push_back(describe(model->plan()));
  }
  if (reference_) {
    descriptions.push_back(describe(reference_->plan()));
  }
  return descriptions;
}

std::vector<Quality> Evaluation::run(const TokenSequences& sequences,
                                     const EvaluationOptions& options) const {
  std::int64_t row_bytes = 0;
  for (const ModelDescription& model : descriptions()) {
    row_bytes = std::max(row_bytes, bytes_of(model.dtype, model.hidden_size));
    for (const std::vector<std::int32_t>& tokens : sequences) {
      check_tokens("eval", model, tokens);
    }
  }
  const std::vector<TokenSequences> trips =
      split(sequences, options.state_bytes / (kSweeps * row_bytes));
  require(!trips.empty(), "eval: the text must have two tokens or more, to predict one");

  std::vector<Tally> tallies;
  std::int64_t steps = reference_ && !options.by_layer ? reference_->blocks() : 0;
  for (const auto& model : models_) {
    Tally& tally = tallies.emplace_back(Tally{.model = model.get()});
    if (options.by_layer) {
      check_alike(*model, reference_.get());
      tally.layers.resize(2 * model->blocks() + 2);
    }
    steps += (options.by_layer ? 2 : 1) * model->blocks() + 1;
  }
  std::int64_t done = 0;
  const auto on_step = [&] {
    if (options.progress) {
      options.progress(++done, steps * std::ssize(trips));
    }
  };

  const ScopedThreads threads(threads_);
  Context context(models_.front()->plan().device, {.threads = threads_});
  for (const TokenSequences& trip : trips) {
    make_trip(context, trip, reference_.get(), tallies, on_step);
  }
  std::vector<Quality> qualities;
  std::ranges::transform(tallies, std::back_inserter(qualities), quality_of);
  return qualities;
}

}  // namespace narrowgauge
