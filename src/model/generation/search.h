#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "narrowgauge/generation.h"

namespace narrowgauge {

class Preparation;

/// One prompt, and what has become of it.
struct Continuation {
  /// The prompt, and the tokens that are settled.
  std::vector<std::int32_t> text;
  std::int64_t prompt_length = 0;
  /// The longest text that the options and the context allow.
  std::int64_t max_length = 0;
  /// Why it ends if it gets that long.
  FinishReason limit = FinishReason::max_tokens;

  std::optional<FinishReason> finish_reason = {};
  /// The logits after `text` offer nothing to pick, so there is no way to go on.
  bool overflowed = false;
  DraftCounts drafts = {};

  [[nodiscard]] std::int64_t length() const { return std::ssize(text); }
  [[nodiscard]] std::int64_t generated() const { return length() - prompt_length; }
  [[nodiscard]] bool is_open() const { return !finish_reason && !overflowed; }
};

/// What a generator was asked to do, and how far it has got.
struct Job {
  Model model;
  Context& context;
  /// Its stop tokens include those of the model that apply.
  GenerationOptions options;
  std::vector<Continuation> continuations;

  [[nodiscard]] bool stops_at(std::int32_t token) const {
    return std::ranges::count(options.stop_tokens, token) > 0;
  }
};

/// A way to choose the tokens of a job, which must outlive it.
class Search {
 public:
  virtual ~Search() = default;

  /// Steps the model once for all open continuations, of which there must be one.
  virtual void advance() = 0;

  /// Of the job's model. A continuation that has ended holds none of it.
  [[nodiscard]] virtual const KvCache& cache() = 0;
};

/// Greedy or sampled, with or without a draft.
[[nodiscard]] std::unique_ptr<Search> make_chain_search(Job& job, Preparation& preparation);

[[nodiscard]] std::unique_ptr<Search> make_beam_search(Job& job, Preparation& preparation);

}  // namespace narrowgauge
