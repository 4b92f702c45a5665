#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "model/generation/cached_model.h"
#include "model/generation/search.h"

namespace narrowgauge {

/// The beam search of one prompt, by the rules that transformers follows by default.
class Beams {
 public:
  /// They take as many sequences of the cache as the job has beams, from `first_sequence` on.
  Beams(const Job& job, Continuation& continuation, std::int64_t first_sequence);

  /// One for each running beam. There are none once the continuation has ended.
  [[nodiscard]] std::vector<Reading> readings() const;

  /// Takes a row of logits for each reading, and may overwrite them.
  void advance(std::span<float> logits, KvCache& cache);

 private:
  struct Beam {
    std::int64_t sequence = 0;
    std::vector<std::int32_t> text;
    double log_probability = 0;
  };

  struct Candidate {
    std::size_t parent = 0;
    std::int32_t token = 0;
    double log_probability = 0;
  };

  /// The likeliest first. It stops the continuation if a beam has overflowed.
  [[nodiscard]] std::vector<Candidate> candidates(std::span<float> logits);

  /// As if it ended with this token.
  [[nodiscard]] double score(const Candidate& candidate) const;
  void finish(const Candidate& candidate);
  [[nodiscard]] bool may_improve(const Candidate& best) const;

  /// Makes these the running beams. Children of one parent share its pages.
  void branch(std::span<const Candidate> survivors, KvCache& cache);

  const Job& job_;
  Continuation& continuation_;
  std::int64_t first_sequence_;
  std::vector<Beam> running_;
  /// Of the best finished beams: at most as many as there are beams.
  std::multiset<double> finished_scores_;
  std::vector<std::int32_t> best_text_;
  FinishReason best_reason_ = FinishReason::max_tokens;
};

}  // namespace narrowgauge
