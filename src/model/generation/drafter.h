#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/generation/cached_model.h"
#include "model/generation/sampler.h"

namespace narrowgauge {

/// A continuation's text, and the tokens that may follow it.
struct Guess {
  std::int64_t sequence = 0;
  std::vector<std::int32_t> text;
  /// The length that the text may reach by guessing.
  std::int64_t max_length = 0;
};

/// Guesses a job's tokens with a cheaper model. It samples with the very noise that the job's model
/// will use, so the two pick alike wherever their logits are close.
class Drafter {
 public:
  Drafter(const Job& job, const Model& draft, Preparation& preparation);

  /// Before anything is generated.
  void read_prompts();

  /// Appends tokens to each text, as far as the draft's vocabulary and context allow.
  void extend(std::span<Guess> guesses);

  /// Forgets all but a sequence's first tokens, if it holds more.
  void keep(std::int64_t sequence, std::int64_t length);

 private:
  [[nodiscard]] bool can_grow(const Guess& guess) const;

  /// Appends one token to each, and returns those that may take another.
  [[nodiscard]] std::vector<Guess*> step(const std::vector<Guess*>& growing);

  const Job& job_;
  CachedModel draft_;
  Sampler sampler_;
};

}  // namespace narrowgauge
