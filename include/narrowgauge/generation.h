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
};

enum class FinishReason : std::uint8_t {
  stop_token,
  max_tokens,
  /// The prompt and the generated tokens together fill the model's context.
  context_full,
};

/// Continues one prompt, a token at a time, at the caller's pace.
class Generator {
 public:
  /// Checks the arguments, makes a cache just large enough and prepares the kernels. The context
  /// must outlive the generator.
  Generator(Model model, Context& context, std::span<const std::int32_t> prompt,
            GenerationOptions options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// The next token, or nothing once generation has ended. A stop token is not returned. The first
  /// call runs the prompt. Throws, from then on, if every logit is NaN or minus infinity.
  [[nodiscard]] std::optional<std::int32_t> next();

  /// Empty until `next` has returned nothing.
  [[nodiscard]] std::optional<FinishReason> finish_reason() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace narrowgauge
