#include "model/generation/beams.h"
#include "model/model_impl.h"

namespace narrowgauge {
namespace {

/// Steps the beams of every prompt together, and ranks their tokens on the host.
class BeamSearch final : public Search {
 public:
  BeamSearch(Job& job, Preparation& preparation)
      : job_(job),
        prompts_(start(job)),
        model_(job.model, job.context, workload(), preparation),
        logits_(sequences() * job.model.description().vocabulary) {}

  void advance() override {
    const Tensor logits = model_.read(readings());
    job_.context.copy(logits, Tensor::view(logits_.data(), DType::f32, logits.shape()));
    std::span<float> rest = logits_;
    for (Beams& beams : prompts_) {
      const std::size_t count = beams.readings().size() * model_.description().vocabulary;
      beams.advance(rest.first(count), model_.cache());
      rest = rest.subspan(count);
    }
  }

  [[nodiscard]] const KvCache& cache() override { return model_.cache(); }

 private:
  [[nodiscard]] static std::vector<Beams> start(Job& job) {
    std::vector<Beams> prompts;
    prompts.reserve(job.continuations.size());
    for (Continuation& continuation : job.continuations) {
      prompts.emplace_back(job, continuation, std::ssize(prompts) * job.options.beams);
    }
    return prompts;
  }

  [[nodiscard]] std::int64_t sequences() const { return std::ssize(prompts_) * job_.options.beams; }

  [[nodiscard]] std::vector<Reading> readings() const {
    std::vector<Reading> all;
    for (const Beams& beams : prompts_) {
      const std::vector<Reading> own = beams.readings();
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  /// The tokens that are stored once for all beams: the prompt's whole pages, unless LongRoPE will
  /// make each beam read its text anew.
  [[nodiscard]] std::int64_t shared_tokens(const Continuation& continuation) const {
    const std::int64_t prompt = continuation.prompt_length;
    if (job_.model.impl().rope_switch_between(prompt, continuation.max_length)) {
      return 0;
    }
    return prompt - prompt % CacheOptions{}.page_tokens;
  }

  [[nodiscard]] CachedModel::Workload workload() const {
    std::int64_t tokens = 0;
    for (const Continuation& continuation : job_.continuations) {
      const std::int64_t shared = shared_tokens(continuation);
      tokens += shared + job_.options.beams * (continuation.max_length - shared);
    }
    return {
        .cache = {.tokens = tokens, .sequences = sequences(), .rewind_tokens = 0},
        .prompts = readings(),
        .steps = {.tokens = sequences()},
    };
  }

  Job& job_;
  std::vector<Beams> prompts_;
  CachedModel model_;
  std::vector<float> logits_;
};

}  // namespace

std::unique_ptr<Search> make_beam_search(Job& job, Preparation& preparation) {
  return std::make_unique<BeamSearch>(job, preparation);
}

}  // namespace narrowgauge
