#include "model/generation/search.h"

#include <cmath>

#include "layers/dispatch.h"
#include "layers/kv_cache_impl.h"
#include "model/tiny_checkpoint.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

struct Outcome {
  std::vector<Tokens> tokens;
  std::vector<std::optional<FinishReason>> reasons;
  DraftCounts drafts;
};

TinyCheckpoint with_rope(const std::string& scaling) {
  TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  checkpoint.config["rope_scaling"] = scaling;
  checkpoint.config["max_position_embeddings"] = "140";
  return checkpoint;
}

/// Rotates by other factors beyond 68 tokens.
TinyCheckpoint long_rope() {
  return with_rope(R"({"type": "longrope", "original_max_position_embeddings": 68,
      "short_factor": [1, 1, 1, 1, 2, 2, 2, 2], "long_factor": [2, 3, 4, 5, 6, 7, 8, 9]})");
}

/// Stretches beyond 140 tokens.
TinyCheckpoint dynamic_rope() {
  return with_rope(R"({"type": "dynamic", "factor": 64})");
}

std::int64_t used_pages(const KvCache& cache) {
  return cache.pages() - cache.impl().ledger().pools().front().free_pages();
}

class Searches : public DeviceTest {
 protected:
  [[nodiscard]] static Model load(const TinyCheckpoint& checkpoint = TinyCheckpoint::llama(),
                                  LoadOptions options = {}) {
    options.device = GetParam();
    options.dtype = DType::f32;
    return checkpoint.load(options);
  }

  [[nodiscard]] static Outcome together(const Model& model, const std::vector<Tokens>& prompts,
                                        const GenerationOptions& options) {
    Context context(GetParam());
    Generator generator(model, context, prompts, options);
    Outcome outcome;
    for (std::int64_t index = 0; index < std::ssize(prompts); ++index) {
      Tokens& tokens = outcome.tokens.emplace_back();
      while (const std::optional<std::int32_t> token = generator.next(index)) {
        tokens.push_back(*token);
      }
      outcome.reasons.push_back(generator.finish_reason(index));
      outcome.drafts.proposed += generator.draft_counts(index).proposed;
      outcome.drafts.accepted += generator.draft_counts(index).accepted;
    }
    return outcome;
  }

  /// Compares a batch with each prompt alone and without a draft.
  DraftCounts expect_as_alone(const Model& model, GenerationOptions options) const {
    const Outcome batch = together(model, prompts_, options);
    options.draft.reset();
    for (std::size_t index = 0; index < prompts_.size(); ++index) {
      const Outcome alone = together(model, {prompts_[index]}, options);
      EXPECT_EQ(batch.tokens[index], alone.tokens.front()) << "prompt " << index;
      EXPECT_EQ(batch.reasons[index], alone.reasons.front()) << "prompt " << index;
    }
    return batch.drafts;
  }

  [[nodiscard]] static Continuation continuation(std::int64_t prompt, std::int64_t max_length) {
    return {.text = random_tokens(prompt), .prompt_length = prompt, .max_length = max_length};
  }

  std::vector<Tokens> prompts_ = {random_tokens(60, 1), random_tokens(1, 2), random_tokens(130, 3)};
};

TEST_P(Searches, ABatchGivesWhatEachPromptGivesAlone) {
  const Model model = load();
  const std::int32_t stop = together(model, {prompts_[0]}, {.max_tokens = 4}).tokens[0].back();
  expect_as_alone(model, {.max_tokens = 12, .stop_tokens = {stop}});
  expect_as_alone(model, {.max_tokens = 12, .temperature = 2, .top_k = 30, .seed = 3});
  expect_as_alone(model, {.max_tokens = 12, .stop_tokens = {stop}, .beams = 3});
  expect_as_alone(load(long_rope()), {.max_tokens = 12});
  // The longest prompt has no room at all.
  expect_as_alone(load(TinyCheckpoint::gpt2(), {.max_context = 130}), {.max_tokens = 5});
}

TEST_P(Searches, AnyDraftGivesTheSameTokens) {
  const Model model = load();
  const Model near = load(TinyCheckpoint::llama(), {.scheme = Scheme::named("w4a16")});
  const Model unrelated = load(TinyCheckpoint::gpt2(), {.max_context = 65});
  for (const float temperature : {0.0F, 1.0F}) {
    const auto counts = [&](const Model& draft) {
      return expect_as_alone(model, {.max_tokens = 16, .temperature = temperature, .draft = draft});
    };
    // After the first token, each step yields four guesses and one more.
    const DraftCounts itself = counts(model);
    EXPECT_EQ(itself.proposed, 3 * 12);
    EXPECT_EQ(itself.accepted, itself.proposed);

    const DraftCounts mixed = counts(near);
    EXPECT_GT(mixed.accepted, 0);
    EXPECT_LT(mixed.accepted, mixed.proposed);
    EXPECT_GT(counts(unrelated).proposed, 0);
  }
}

TEST_P(Searches, ADraftStopsAtAStopTokenAmongItsGuesses) {
  const Model model = load();
  const std::int32_t stop = together(model, {prompts_[0]}, {.max_tokens = 3}).tokens[0].back();
  expect_as_alone(model, {.max_tokens = 8, .stop_tokens = {stop}, .draft = model});
}

TEST_P(Searches, GuessesAreRotatedAsSingleTokensAre) {
  const auto accepted = [&](const Model& model, const Tokens& prompt) {
    const GenerationOptions options = {.max_tokens = 24, .draft = model, .draft_tokens = 20};
    expect_as_alone(model, options);
    return together(model, {prompt}, options).drafts.accepted;
  };
  // From 61 tokens to 68. At 69 the text is read anew, and then from 70 to 83.
  EXPECT_EQ(accepted(load(long_rope()), prompts_[0]), 7 + 13);
  // From 131 tokens to 140.
  EXPECT_EQ(accepted(load(dynamic_rope()), prompts_[2]), 9);
  expect_as_alone(load(), {.max_tokens = 16, .draft = load(long_rope())});
}

TEST_P(Searches, BeamsHaveRoomToCrossLongRope) {
  expect_as_alone(load(long_rope()), {.max_tokens = 10, .beams = 3});
}

TEST_P(Searches, KeepEnoughBehindAWindow) {
  const Model model = load(TinyCheckpoint::windowed());
  const Model near = load(TinyCheckpoint::windowed(), {.scheme = Scheme::named("w4a16")});
  // Wrong guesses are cut off across the end of a page, in both models.
  expect_as_alone(model, {.max_tokens = 30, .draft = near, .draft_tokens = 12});
  expect_as_alone(model, {.max_tokens = 30, .beams = 3});
}

TEST_P(Searches, AContinuationThatEndsFreesItsPages) {
  Context context(GetParam());
  Job job = {.model = load(),
             .context = context,
             .options = {},
             .continuations = {continuation(130, 132), continuation(5, 8)}};
  Preparation preparation(context.impl().hardware());
  const std::unique_ptr<Search> search = make_chain_search(job, preparation);
  for (const std::int64_t pages : {3 + 1, 1, 0}) {
    search->advance();
    EXPECT_EQ(used_pages(search->cache()), pages);
  }
}

TEST_P(Searches, BeamsStoreThePromptOnce) {
  Context context(GetParam());
  Job job = {.model = load(),
             .context = context,
             .options = {.beams = 4},
             .continuations = {continuation(4 * 64 + 10, 4 * 64 + 20)}};
  Preparation preparation(context.impl().hardware());
  const std::unique_ptr<Search> search = make_beam_search(job, preparation);
  EXPECT_LT(search->cache().pages(), 2 * 4 + 4);
  while (job.continuations.front().is_open()) {
    EXPECT_LE(used_pages(search->cache()), 4 + 4);
    search->advance();
  }
  EXPECT_EQ(used_pages(search->cache()), 0);
}

TEST_P(Searches, AnOverflowEndsOnlyItsOwnPrompt) {
  TinyCheckpoint checkpoint = TinyCheckpoint::gpt2();
  auto* positions = static_cast<float*>(checkpoint.tensors.at("transformer.wpe.weight").data());
  // Each term fits in fp16, but their sum at position 61 does not.
  positions[61 * TinyCheckpoint::kHidden] = 60'000;
  auto* bias = static_cast<float*>(checkpoint.tensors.at("transformer.h.0.mlp.c_proj.bias").data());
  bias[0] = 10'000;
  const Model model = checkpoint.load({.device = GetParam(), .dtype = DType::f16});
  prompts_.pop_back();
  for (const std::int64_t beams : {1, 2}) {
    Context context(GetParam());
    Generator generator(model, context, prompts_, {.max_tokens = 6, .beams = beams});
    EXPECT_TRUE(generator.next(0) && generator.next(0));
    EXPECT_REFUSED(generator.next(0), "position 61");
    while (generator.next(1)) {
    }
    EXPECT_EQ(generator.finish_reason(1), FinishReason::max_tokens);
  }
}

TEST_P(Searches, TakeNoMemoryOnceConstructed) {
  const Model model = load(TinyCheckpoint::llama(), {.scheme = Scheme::named("w8a8-int8")});
  for (const GenerationOptions& options : {GenerationOptions{.max_tokens = 9, .beams = 3},
                                           GenerationOptions{.max_tokens = 9, .draft = load()}}) {
    CountingContext counting(GetParam());
    Generator generator(model, counting.context, prompts_, options);
    const int prepared = counting.allocations;
    while (generator.next()) {
    }
    EXPECT_EQ(counting.allocations, prepared);
  }
}

TEST_P(Searches, RefuseBadArguments) {
  const Model model = load();
  const Device elsewhere = GetParam() == Device::cpu() ? Device::reference() : Device::cpu();
  const Model distant = TinyCheckpoint::llama().load({.device = elsewhere});
  EXPECT_REFUSED(together(model, {}, {}), "from 1 to 65536 prompts");
  EXPECT_REFUSED(together(model, {{1}, {}}, {}), "the prompt at index 1 is empty");
  EXPECT_REFUSED(together(model, prompts_, {.beams = 0}), "beams must be");
  EXPECT_REFUSED(together(model, prompts_, {.length_penalty = NAN}), "length_penalty");
  EXPECT_REFUSED(together(model, prompts_, {.draft_tokens = 0}), "draft_tokens");
  EXPECT_REFUSED(together(model, prompts_, {.temperature = 1, .beams = 2}), "does not sample");
  EXPECT_REFUSED(together(model, prompts_, {.beams = 2, .draft = model}), "cannot use a draft");
  EXPECT_REFUSED(together(model, prompts_, {.draft = distant}), "but the draft is on");

  Context context(GetParam());
  Generator generator(model, context, prompts_);
  EXPECT_REFUSED(generator.next(3), "from 0 to 2, but is 3");
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Searches);

}  // namespace
}  // namespace narrowgauge::test
