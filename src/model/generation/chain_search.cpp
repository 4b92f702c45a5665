#include <algorithm>
#include <optional>

#include "model/generation/drafter.h"
#include "model/generation/search.h"

namespace narrowgauge {
namespace {

/// One step reads each continuation's latest token and a chain of guesses, which is empty without a
/// draft. The model picks a token after each, and its picks count for as long as the guesses before
/// them were its own picks. So the draft decides only how many tokens a step yields.
class ChainSearch final : public Search {
 public:
  ChainSearch(Job& job, Preparation& preparation)
      : job_(job),
        model_(job.model, job.context, workload(), preparation),
        sampler_(job, job.model.description().vocabulary, max_rows(), preparation) {
    if (job.options.draft) {
      drafter_.emplace(job, *job.options.draft, preparation);
    }
  }

  void advance() override {
    const std::vector<Guess> guesses = guess();
    std::vector<Reading> readings;
    std::vector<Draws> draws;
    for (const Guess& guess : guesses) {
      const Continuation& continuation = job_.continuations[guess.sequence];
      readings.push_back({.sequence = guess.sequence, .text = guess.text});
      draws.push_back({.first = continuation.generated(),
                       .count = 1 + std::ssize(guess.text) - continuation.length()});
    }
    const bool has_guesses = std::ranges::max(draws, {}, &Draws::count).count > 1;
    const std::vector<std::int32_t> picks =
        sampler_.pick(model_.read(readings, has_guesses ? LogitRows::all : LogitRows::last), draws);

    std::span<const std::int32_t> rest = picks;
    for (std::size_t index = 0; index < guesses.size(); ++index) {
      settle(guesses[index], rest.first(draws[index].count));
      forget_the_rest(guesses[index].sequence);
      rest = rest.subspan(draws[index].count);
    }
  }

  [[nodiscard]] const KvCache& cache() override { return model_.cache(); }

 private:
  [[nodiscard]] std::int64_t max_guesses() const {
    return job_.options.draft ? job_.options.draft_tokens : 0;
  }

  [[nodiscard]] std::int64_t max_rows() const {
    return std::ssize(job_.continuations) * (1 + max_guesses());
  }

  [[nodiscard]] std::vector<Reading> open_texts() const {
    std::vector<Reading> readings;
    for (std::int64_t index = 0; index < std::ssize(job_.continuations); ++index) {
      if (job_.continuations[index].is_open()) {
        readings.push_back({.sequence = index, .text = job_.continuations[index].text});
      }
    }
    return readings;
  }

  [[nodiscard]] CachedModel::Workload workload() const {
    std::int64_t tokens = 0;
    for (const Continuation& continuation : job_.continuations) {
      tokens += continuation.max_length;
    }
    return {
        .cache = {.tokens = tokens,
                  .sequences = std::ssize(job_.continuations),
                  .rewind_tokens = max_guesses()},
        .prompts = open_texts(),
        .steps = {.tokens = max_rows(), .logits = LogitRows::all},
    };
  }

  /// For each open continuation.
  [[nodiscard]] std::vector<Guess> guess() {
    std::vector<Guess> guesses;
    bool is_up_to_date = true;
    for (const Reading& reading : open_texts()) {
      const Continuation& continuation = job_.continuations[reading.sequence];
      guesses.push_back({.sequence = reading.sequence,
                         .text = continuation.text,
                         .max_length = longest_guess(continuation)});
      is_up_to_date = is_up_to_date && model_.unread(reading).size() == 1;
    }
    if (!drafter_) {
      return guesses;
    }
    if (job_.continuations[guesses.front().sequence].generated() == 0) {
      drafter_->read_prompts();
    } else if (is_up_to_date) {
      // Checking guesses takes the logits of every token read, which a long text must not get.
      drafter_->extend(guesses);
    }
    return guesses;
  }

  /// It leaves room for the model's own token.
  [[nodiscard]] std::int64_t longest_guess(const Continuation& continuation) const {
    const std::int64_t length = continuation.length();
    std::int64_t longest =
        std::min(length + job_.options.draft_tokens, continuation.max_length - 1);
    while (longest > length && !model_.rotates_alike(length, longest)) {
      --longest;
    }
    return longest;
  }

  void settle(const Guess& guess, std::span<const std::int32_t> picks) {
    Continuation& continuation = job_.continuations[guess.sequence];
    const auto guessed = std::span(guess.text).subspan(continuation.length());
    const std::int64_t accepted = std::ranges::mismatch(guessed, picks).in1 - guessed.begin();
    continuation.drafts.proposed += std::ssize(guessed);
    continuation.drafts.accepted += accepted;

    for (const std::int32_t token : picks.first(accepted + 1)) {
      if (token < 0) {
        continuation.overflowed = true;
        return;
      }
      if (job_.stops_at(token)) {
        continuation.finish_reason = FinishReason::stop_token;
        return;
      }
      continuation.text.push_back(token);
    }
    if (continuation.length() == continuation.max_length) {
      continuation.finish_reason = continuation.limit;
    }
  }

  /// Drops wrong guesses from the caches, and all of a continuation that has ended.
  void forget_the_rest(std::int64_t sequence) {
    const Continuation& continuation = job_.continuations[sequence];
    const std::int64_t kept = continuation.is_open() ? continuation.length() - 1 : 0;
    model_.cache().truncate(sequence, kept);
    if (drafter_) {
      drafter_->keep(sequence, kept);
    }
  }

  Job& job_;
  CachedModel model_;
  Sampler sampler_;
  std::optional<Drafter> drafter_;
};

}  // namespace

std::unique_ptr<Search> make_chain_search(Job& job, Preparation& preparation) {
  return std::make_unique<ChainSearch>(job, preparation);
}

}  // namespace narrowgauge
