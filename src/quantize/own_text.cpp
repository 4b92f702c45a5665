#include "quantize/own_text.h"

#include <algorithm>
#include <random>
#include <span>

#include "core/check.h"
#include "model/build.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMebibyte = std::int64_t{1} << 20;
constexpr std::int64_t kScratchAllowance = 512 * kMebibyte;
constexpr std::int64_t kCacheAllowance = 2048 * kMebibyte;
constexpr std::int64_t kLargestBatch = 128;

/// It does not depend on the free memory, so that neither does the text.
std::int64_t batch_size(const ModelDescription& model, const OwnText& wanted) {
  const std::int64_t sequence_bytes = wanted.length * model.cache_bytes_per_token;
  const std::int64_t batch = std::clamp<std::int64_t>(kCacheAllowance / sequence_bytes, 1,
                                                      std::min(wanted.samples, kLargestBatch));
  const std::int64_t needed = model.weight_bytes + batch * sequence_bytes + kScratchAllowance;
  const std::int64_t available = runtime_of(model.device).free_bytes();
  require(needed <= available, "quantize: to write its own calibration text the model needs about ",
          needed / kMebibyte, " MiB, but ", model.device, " has ", available / kMebibyte,
          " MiB free; give a file with --calibration");
  return batch;
}

/// Continues sequences of one length together. `Generator` would give them all the same noise, and
/// so draw them towards one text.
class Writer {
 public:
  Writer(const Model& model, Context& context, std::span<std::vector<std::int32_t>> sequences,
         std::int64_t length)
      : model_(model),
        context_(context),
        sequences_(sequences),
        cache_(model.make_cache({.tokens = rows() * length, .sequences = rows()})),
        logits_(context.allocate(DType::f32, {rows(), model.description().vocabulary})),
        picked_(context.allocate(DType::i32, {rows()})),
        length_(length) {}

  /// `draw` counts the tokens that were sampled before.
  void add_tokens(std::int64_t draw) {
    Batch batch;
    for (std::int64_t row = 0; row < rows(); ++row) {
      batch.sequences.push_back({.index = row,
                                 .tokens = std::span(sequences_[row]).subspan(cache_.length(row)),
                                 .planned_length = length_});
    }
    model_.step(context_, batch, cache_, logits_);
    run<Sampling>(context_, {.rows = rows(), .vocabulary = columns_of(logits_), .temperature = 1},
                  {.logits = as_matrix(logits_, "the logits"),
                   .draw = static_cast<std::uint64_t>(draw),
                   .tokens = static_cast<std::int32_t*>(picked_.data())});

    std::vector<std::int32_t> tokens(rows());
    context_.copy(picked_, Tensor::view(tokens.data(), DType::i32, {rows()}));
    for (std::int64_t row = 0; row < rows(); ++row) {
      require(tokens[row] >= 0, "quantize: the model's logits are not finite in ",
              model_.description().dtype, ", so it cannot write its own calibration text");
      sequences_[row].push_back(tokens[row]);
    }
  }

  [[nodiscard]] std::int64_t rows() const { return std::ssize(sequences_); }

 private:
  const Model& model_;
  Context& context_;
  std::span<std::vector<std::int32_t>> sequences_;
  KvCache cache_;
  Tensor logits_;
  Tensor picked_;
  std::int64_t length_;
};

}  // namespace

TokenSequences write_own_text(const DecoderPlan& plan, const WeightSource& source, Context& context,
                              const OwnText& wanted,
                              const std::function<void(std::int64_t, std::int64_t)>& progress) {
  const std::int64_t batch = batch_size(describe(plan), wanted);
  const Model model = build_model(plan, source, {});

  const std::int64_t given = std::min(std::ssize(wanted.start) + 1, wanted.length);
  TokenSequences sequences(wanted.samples, wanted.start);
  std::mt19937_64 engine;
  for (std::vector<std::int32_t>& tokens : sequences) {
    tokens.resize(given);
    tokens.back() = static_cast<std::int32_t>(engine() % plan.config.vocabulary);
  }

  std::int64_t sampled = 0;
  for (std::int64_t first = 0; first < wanted.samples; first += batch) {
    const std::int64_t count = std::min(batch, wanted.samples - first);
    Writer writer(model, context, std::span(sequences).subspan(first, count), wanted.length);
    for (std::int64_t length = given; length < wanted.length; ++length) {
      writer.add_tokens(sampled);
      sampled += count;
      progress(sampled, wanted.samples * (wanted.length - given));
    }
  }
  return sequences;
}

}  // namespace narrowgauge
