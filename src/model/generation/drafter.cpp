#include "model/generation/drafter.h"

#include <algorithm>

namespace narrowgauge {
namespace {

bool fits(const ModelDescription& draft, std::int64_t length,
          std::span<const std::int32_t> unread) {
  return length <= draft.max_context &&
         std::ranges::all_of(unread, [&](std::int32_t token) { return token < draft.vocabulary; });
}

std::vector<Reading> readable_prompts(const Job& job, const ModelDescription& draft) {
  std::vector<Reading> prompts;
  for (std::int64_t index = 0; index < std::ssize(job.continuations); ++index) {
    const Continuation& continuation = job.continuations[index];
    if (continuation.is_open() && fits(draft, continuation.length(), continuation.text)) {
      prompts.push_back({.sequence = index, .text = continuation.text});
    }
  }
  return prompts;
}

CachedModel::Workload workload_of(const Job& job, const ModelDescription& draft) {
  const std::int64_t sequences = std::ssize(job.continuations);
  std::int64_t tokens = 0;
  for (const Continuation& continuation : job.continuations) {
    tokens += std::min(continuation.max_length, draft.max_context);
  }
  return {
      .cache = {.tokens = tokens,
                .sequences = sequences,
                .rewind_tokens = job.options.draft_tokens},
      .prompts = readable_prompts(job, draft),
      // If all guesses were right, the last of them is unread as well as the model's own token.
      .steps = {.tokens = 2 * sequences},
  };
}

}  // namespace

Drafter::Drafter(const Job& job, const Model& draft, Preparation& preparation)
    : job_(job),
      draft_(draft, job.context, workload_of(job, draft.description()), preparation),
      // Models of one tokenizer may pad their vocabularies differently.
      sampler_(job, std::min(draft.description().vocabulary, job.model.description().vocabulary),
               std::ssize(job.continuations), preparation) {}

void Drafter::read_prompts() {
  if (const std::vector prompts = readable_prompts(job_, draft_.description()); !prompts.empty()) {
    draft_.read(prompts);
  }
}

void Drafter::extend(std::span<Guess> guesses) {
  std::vector<Guess*> growing;
  for (Guess& guess : guesses) {
    if (can_grow(guess)) {
      growing.push_back(&guess);
    }
  }
  while (!growing.empty()) {
    growing = step(growing);
  }
}

void Drafter::keep(std::int64_t sequence, std::int64_t length) {
  KvCache& cache = draft_.cache();
  cache.truncate(sequence, std::min(length, cache.length(sequence)));
}

bool Drafter::can_grow(const Guess& guess) const {
  const std::int64_t length = std::ssize(guess.text);
  return length < guess.max_length &&
         fits(draft_.description(), length, draft_.unread({guess.sequence, guess.text}));
}

std::vector<Guess*> Drafter::step(const std::vector<Guess*>& growing) {
  std::vector<Reading> readings;
  std::vector<Draws> draws;
  for (const Guess* guess : growing) {
    const std::int64_t prompt_length = job_.continuations[guess->sequence].prompt_length;
    readings.push_back({.sequence = guess->sequence, .text = guess->text});
    draws.push_back({.first = std::ssize(guess->text) - prompt_length});
  }
  const std::vector<std::int32_t> tokens = sampler_.pick(draft_.read(readings), draws);

  std::vector<Guess*> still_growing;
  for (std::size_t index = 0; index < growing.size(); ++index) {
    // A draft that overflows only stops guessing.
    if (tokens[index] < 0) {
      continue;
    }
    Guess& guess = *growing[index];
    guess.text.push_back(tokens[index]);
    if (!job_.stops_at(tokens[index]) && can_grow(guess)) {
      still_growing.push_back(&guess);
    }
  }
  return still_growing;
}

}  // namespace narrowgauge
