#include "model/generation/beams.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

namespace narrowgauge {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// Ties go to the lowest id.
std::vector<std::int32_t> likeliest(std::span<const float> logits, std::int64_t count) {
  std::vector<std::int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto end = tokens.begin() + std::min(count, std::ssize(tokens));
  std::partial_sort(tokens.begin(), end, tokens.end(), [&](std::int32_t left, std::int32_t right) {
    return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
  });
  return {tokens.begin(), end};
}

double log_sum_exp(std::span<const float> logits, float largest) {
  double sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit - largest);
  }
  return largest + std::log(sum);
}

}  // namespace

Beams::Beams(const Job& job, Continuation& continuation, std::int64_t first_sequence)
    : job_(job), continuation_(continuation), first_sequence_(first_sequence) {
  if (continuation.is_open()) {
    running_.push_back({.sequence = first_sequence, .text = continuation.text});
  }
}

std::vector<Reading> Beams::readings() const {
  std::vector<Reading> readings;
  readings.reserve(running_.size());
  for (const Beam& beam : running_) {
    readings.push_back({.sequence = beam.sequence, .text = beam.text});
  }
  return readings;
}

void Beams::advance(std::span<float> logits, KvCache& cache) {
  if (running_.empty()) {
    return;
  }
  const std::int64_t width = job_.options.beams;
  const bool is_last_step = std::ssize(running_.front().text) + 1 == continuation_.max_length;
  const std::vector<Candidate> ranked = candidates(logits);
  std::vector<Candidate> survivors;
  for (std::int64_t rank = 0; rank < std::ssize(ranked) && std::ssize(survivors) < width; ++rank) {
    if (!is_last_step && !job_.stops_at(ranked[rank].token)) {
      survivors.push_back(ranked[rank]);
    } else if (rank < width) {
      finish(ranked[rank]);
    }
  }

  if (continuation_.is_open() && (survivors.empty() || !may_improve(survivors.front()))) {
    continuation_.text = std::move(best_text_);
    continuation_.finish_reason = best_reason_;
    survivors.clear();
  }
  branch(survivors, cache);
}

std::vector<Beams::Candidate> Beams::candidates(std::span<float> logits) {
  const std::size_t vocabulary = logits.size() / running_.size();
  // Enough for one parent to supply every survivor, even if each stop token ranks above them.
  const std::int64_t per_beam = job_.options.beams + std::ssize(job_.options.stop_tokens);
  std::ranges::replace_if(
      logits, [](float logit) { return std::isnan(logit); }, kMinusInfinity);

  std::vector<Candidate> found;
  for (std::size_t parent = 0; parent < running_.size(); ++parent) {
    const std::span<const float> row = logits.subspan(parent * vocabulary, vocabulary);
    const std::vector<std::int32_t> tokens = likeliest(row, per_beam);
    const float largest = row[tokens.front()];
    if (!std::isfinite(largest)) {
      continuation_.text = running_[parent].text;
      continuation_.overflowed = true;
      return {};
    }
    const double offset = running_[parent].log_probability - log_sum_exp(row, largest);
    for (const std::int32_t token : tokens) {
      found.push_back({.parent = parent, .token = token, .log_probability = offset + row[token]});
    }
  }
  std::ranges::stable_sort(found, std::greater(), &Candidate::log_probability);
  return found;
}

double Beams::score(const Candidate& candidate) const {
  const std::int64_t length =
      std::ssize(running_[candidate.parent].text) + 1 - continuation_.prompt_length;
  return candidate.log_probability / std::pow(length, job_.options.length_penalty);
}

void Beams::finish(const Candidate& candidate) {
  if (finished_scores_.empty() || score(candidate) > *finished_scores_.rbegin()) {
    const bool stops = job_.stops_at(candidate.token);
    best_reason_ = stops ? FinishReason::stop_token : continuation_.limit;
    best_text_ = running_[candidate.parent].text;
    if (!stops) {
      best_text_.push_back(candidate.token);
    }
  }
  finished_scores_.insert(score(candidate));
  if (std::ssize(finished_scores_) > job_.options.beams) {
    finished_scores_.erase(finished_scores_.begin());
  }
}

bool Beams::may_improve(const Candidate& best) const {
  return std::ssize(finished_scores_) < job_.options.beams ||
         score(best) > *finished_scores_.begin();
}

void Beams::branch(std::span<const Candidate> survivors, KvCache& cache) {
  std::set<std::int64_t> inheritable;
  for (const Candidate& survivor : survivors) {
    inheritable.insert(running_[survivor.parent].sequence);
  }
  std::vector<std::int64_t> vacant;
  for (std::int64_t index = 0; index < job_.options.beams; ++index) {
    if (const std::int64_t sequence = first_sequence_ + index; !inheritable.contains(sequence)) {
      cache.release(sequence);
      vacant.push_back(sequence);
    }
  }

  std::vector<Beam> children;
  for (const Candidate& survivor : survivors) {
    Beam child = running_[survivor.parent];
    child.text.push_back(survivor.token);
    child.log_probability = survivor.log_probability;
    if (const bool is_first_child = inheritable.erase(child.sequence) > 0; !is_first_child) {
      cache.fork(child.sequence, vacant.back());
      child.sequence = vacant.back();
      vacant.pop_back();
    }
    children.push_back(std::move(child));
  }
  running_ = std::move(children);
}

}  // namespace narrowgauge
