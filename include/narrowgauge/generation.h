#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/model.h"

namespace narrowgauge {

struct GenerationOptions {
  std::int64_t max_tokens = 256;
  /// 0 is greedy.
  float temperature = 0;
  /// Samples among the `top_k` likeliest tokens; 0 keeps all.
  std::int64_t top_k = 0;
  /// Of those, samples among the likeliest that together hold this much probability.
  float top_p = 1;
  std::uint64_t seed = 0;
  /// Tokens that end generation, besides the model's own.
  std::vector<std::int32_t> stop_tokens = {};
  /// Goes on past the model's own stop tokens, as a benchmark must.
  bool ignore_model_stop_tokens = false;

  /// Above 1, searches with so many beams for the likeliest continuation. That excludes a
  /// temperature and a draft.
  std::int64_t beams = 1;
  /// Finished beams are ranked by their log-probability over their length to this power.
  float length_penalty = 1;

  /// A cheaper model on the same device, whose guesses the model checks several at a time. It
  /// changes the speed and not the tokens, and helps only if it has the same tokenizer.
  std::optional<Model> draft = {};
  /// The most that it guesses ahead.
  std::int64_t draft_tokens = 4;
};

enum class FinishReason : std::uint8_t {
  stop_token,
  max_tokens,
  /// The prompt and the generated tokens together fill the model's context.
  context_full,
};

struct DraftCounts {
  std::int64_t proposed = 0;
  std::int64_t accepted = 0;
};

/// Continues prompts, a token at a time, at the caller's pace. Prompts are numbered from 0. They
/// run as one batch, and each gets the tokens that it would get alone.
class Generator {
 public:
  /// Checks the arguments, makes a cache just large enough and prepares the kernels. The context
  /// must outlive the generator.
  Generator(Model model, Context& context, std::span<const std::vector<std::int32_t>> prompts,
            GenerationOptions options = {});
  Generator(Model model, Context& context, std::span<const std::int32_t> prompt,
            GenerationOptions options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// A prompt's next token, or nothing once it has ended. A stop token is not returned. It steps
  /// the whole batch as far as it must, and keeps the other prompts' tokens until they are asked
  /// for. Throws, from then on, if every logit of this prompt is NaN or minus infinity.
  [[nodiscard]] std::optional<std::int32_t> next(std::int64_t prompt = 0);

  /// Steps the batch at most once, and says whether `next` now has its answer. With it a caller
  /// keeps control during a beam search, whose tokens all come at the end.
  [[nodiscard]] bool poll(std::int64_t prompt = 0);

  /// Empty until `next` has returned nothing.
  [[nodiscard]] std::optional<FinishReason> finish_reason(std::int64_t prompt = 0) const;

  /// The draft's guesses so far.
  [[nodiscard]] DraftCounts draft_counts(std::int64_t prompt = 0) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace narrowgauge
