#include "model/generation/check.h"

#include <cmath>
#include <string>

#include "core/check.h"
#include "model/model_impl.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMaxBeams = 1024;
constexpr std::int64_t kMaxDraftTokens = 64;
/// Any length to this power is well within a double.
constexpr float kMaxLengthPenalty = 32;

}  // namespace

void check_generation_options(const GenerationOptions& options) {
  require(options.max_tokens >= 0, "generate: max_tokens must not be negative, but is ",
          options.max_tokens);
  require(std::isfinite(options.temperature) && options.temperature >= 0,
          "generate: temperature must be finite and not negative, but is ", options.temperature);
  require(options.top_k >= 0, "generate: top_k must not be negative, but is ", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1,
          "generate: top_p must be above 0 and at most 1, but is ", options.top_p);
  require(options.beams >= 1 && options.beams <= kMaxBeams, "generate: beams must be from 1 to ",
          kMaxBeams, ", but is ", options.beams);
  require(std::abs(options.length_penalty) <= kMaxLengthPenalty,
          "generate: length_penalty must be from ", -kMaxLengthPenalty, " to ", kMaxLengthPenalty,
          ", but is ", options.length_penalty);
  require(options.draft_tokens >= 1 && options.draft_tokens <= kMaxDraftTokens,
          "generate: draft_tokens must be from 1 to ", kMaxDraftTokens, ", but is ",
          options.draft_tokens);
  if (options.beams > 1) {
    require(options.temperature == 0,
            "generate: beam search does not sample, so temperature must be 0, but is ",
            options.temperature);
    require(!options.draft, "generate: beam search cannot use a draft");
  }
}

void check_generation(const ModelDescription& model,
                      std::span<const std::vector<std::int32_t>> prompts,
                      const GenerationOptions& options) {
  check_generation_options(options);
  const std::int64_t max_prompts = CacheLedger::kMaxSequences / options.beams;
  require(!prompts.empty() && std::ssize(prompts) <= max_prompts,
          "generate: a batch must have from 1 to ", max_prompts, " prompts, but has ",
          prompts.size());
  for (std::size_t index = 0; index < prompts.size(); ++index) {
    const std::string subject = prompts.size() == 1
                                    ? "generate: the prompt"
                                    : concat("generate: the prompt at index ", index);
    require(!prompts[index].empty(), subject, " is empty, but must have at least one token");
    check_tokens(subject, model, prompts[index]);
  }
  for (const std::int32_t token : options.stop_tokens) {
    require(token >= 0 && token < model.vocabulary, "generate: stop token ", token,
            " is outside the vocabulary of 0 to ", model.vocabulary - 1);
  }
  if (options.draft) {
    require(options.draft->device() == model.device, "generate: the model is on ", model.device,
            ", but the draft is on ", options.draft->device());
  }
}

}  // namespace narrowgauge
