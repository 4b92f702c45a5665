#include "narrowgauge/generation.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "model/tiny_checkpoint.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

struct Continuation {
  Tokens tokens;
  std::optional<FinishReason> reason;
};

class Generation : public DeviceTest {
 protected:
  [[nodiscard]] static Model load(const TinyCheckpoint& checkpoint = TinyCheckpoint::llama(),
                                  std::optional<std::int64_t> max_context = {}) {
    return checkpoint.load({.device = GetParam(), .dtype = DType::f32, .max_context = max_context});
  }

  [[nodiscard]] Continuation generate(const Model& model, const GenerationOptions& options) const {
    Context context(GetParam());
    Generator generator(model, context, prompt_, options);
    Continuation continuation;
    while (const std::optional<std::int32_t> token = generator.next()) {
      EXPECT_EQ(generator.finish_reason(), std::nullopt);
      continuation.tokens.push_back(*token);
    }
    EXPECT_EQ(generator.next(), std::nullopt);
    continuation.reason = generator.finish_reason();
    return continuation;
  }

  /// For each generated token, how many are likelier in an uncached pass over the whole text.
  [[nodiscard]] std::vector<std::int64_t> ranks(const Model& model, const Tokens& generated) const {
    Tokens text = prompt_;
    text.insert(text.end(), generated.begin(), generated.end());
    const Tensor logits = logits_of(model, text);
    std::vector<std::int64_t> ranks;
    for (std::int64_t index = std::ssize(prompt_); index < std::ssize(text); ++index) {
      const std::vector<float> row = values_of(logits.slice(0, index - 1, index));
      ranks.push_back(
          std::ranges::count_if(row, [&](float logit) { return logit > row[text[index]]; }));
    }
    return ranks;
  }

  Tokens prompt_ = random_tokens(50);
};

TEST_P(Generation, GreedyEqualsTheUncachedRun) {
  for (const Model& model : {load(TinyCheckpoint::llama()), load(TinyCheckpoint::gpt2())}) {
    const Continuation greedy = generate(model, {.max_tokens = 30});
    EXPECT_EQ(greedy.reason, FinishReason::max_tokens);
    EXPECT_EQ(ranks(model, greedy.tokens), std::vector<std::int64_t>(30, 0));
  }
}

TEST_P(Generation, SamplingFollowsItsSeed) {
  const Model model = load();
  const auto sample = [&](std::uint64_t seed) {
    return generate(model, {.max_tokens = 30, .temperature = 1000, .seed = seed}).tokens;
  };
  const Tokens tokens = sample(1);
  EXPECT_EQ(sample(1), tokens);
  EXPECT_NE(sample(2), tokens);
  // At this temperature noise decides, so one draw used for every step would repeat a token.
  EXPECT_GT(std::set(tokens.begin(), tokens.end()).size(), 15U);
}

TEST_P(Generation, TopKAndTopPNarrowTheChoice) {
  const Model model = load();
  const auto worst_rank = [&](const GenerationOptions& options) {
    return std::ranges::max(ranks(model, generate(model, options).tokens));
  };
  EXPECT_EQ(worst_rank({.max_tokens = 40, .temperature = 1000, .top_k = 3}), 2);
  EXPECT_EQ(worst_rank({.max_tokens = 40, .temperature = 1000, .top_p = 0.015F}), 1);
}

TEST_P(Generation, EndsBeforeAStopToken) {
  const Tokens free = generate(load(), {.max_tokens = 10}).tokens;
  const std::int32_t stop = free[5];
  const Tokens expected(free.begin(), std::ranges::find(free, stop));

  const Continuation by_caller = generate(load(), {.stop_tokens = {stop}});
  EXPECT_EQ(by_caller.tokens, expected);
  EXPECT_EQ(by_caller.reason, FinishReason::stop_token);

  TinyCheckpoint checkpoint = TinyCheckpoint::llama();
  checkpoint.config["eos_token_id"] = concat('[', stop, ']');
  EXPECT_EQ(generate(load(checkpoint), {}).tokens, expected);
  EXPECT_EQ(generate(load(checkpoint), {.max_tokens = 10, .ignore_model_stop_tokens = true}).tokens,
            free);
}

TEST_P(Generation, EndsWithTheContext) {
  for (const std::int64_t room : {0, 4}) {
    const Continuation cut =
        generate(load(TinyCheckpoint::gpt2(), 50 + room), {.max_tokens = INT64_MAX});
    EXPECT_EQ(std::ssize(cut.tokens), room);
    EXPECT_EQ(cut.reason, FinishReason::context_full);
  }
}

TEST_P(Generation, TakesNoMemoryOnceConstructed) {
  const Model model =
      TinyCheckpoint::llama().load({.device = GetParam(), .scheme = Scheme::named("w8a8-int8")});
  for (const std::int64_t length : {1, 7, GetParam().is_host() ? 520 : 4100}) {
    CountingContext counting(GetParam());
    Generator generator(model, counting.context, random_tokens(length),
                        {.max_tokens = 70, .temperature = 1, .top_k = 5});
    const int prepared = counting.allocations;
    while (generator.next()) {
    }
    EXPECT_EQ(counting.allocations, prepared) << length;
  }
}

TEST_P(Generation, ReportsAnOverflow) {
  TinyCheckpoint checkpoint = TinyCheckpoint::gpt2();
  // Each term fits in fp16, but their sum at position 51 does not.
  auto* positions = static_cast<float*>(checkpoint.tensors.at("transformer.wpe.weight").data());
  positions[51 * TinyCheckpoint::kHidden] = 60'000;
  auto* bias = static_cast<float*>(checkpoint.tensors.at("transformer.h.0.mlp.c_proj.bias").data());
  bias[0] = 10'000;

  Context context(GetParam());
  Generator generator(checkpoint.load({.device = GetParam(), .dtype = DType::f16}), context,
                      prompt_);
  EXPECT_TRUE(generator.next() && generator.next());
  EXPECT_REFUSED(generator.next(), "position 51");
  EXPECT_REFUSED(generator.next(), "bfloat16 or float32");
  EXPECT_EQ(generate(load(checkpoint), {.max_tokens = 5}).tokens.size(), 5U);
}

TEST_P(Generation, RefusesBadArguments) {
  const Model model = load();
  EXPECT_REFUSED(generate(model, {.max_tokens = -1}), "max_tokens");
  EXPECT_REFUSED(generate(model, {.temperature = -1}), "temperature");
  EXPECT_REFUSED(generate(model, {.temperature = NAN}), "temperature");
  EXPECT_REFUSED(generate(model, {.top_k = -1}), "top_k");
  EXPECT_REFUSED(generate(model, {.top_p = 0}), "top_p");
  EXPECT_REFUSED(generate(model, {.stop_tokens = {101}}), "stop token 101");
  EXPECT_REFUSED(generate(load(TinyCheckpoint::llama(), 49), {}),
                 "50 tokens exceeds the model's context of 49");
  prompt_.clear();
  EXPECT_REFUSED(generate(model, {}), "the prompt is empty");
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Generation);

}  // namespace
}  // namespace narrowgauge::test
