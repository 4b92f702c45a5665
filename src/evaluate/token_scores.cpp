#include "evaluate/token_scores.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/matrix.h"
#include "core/parallel.h"

namespace narrowgauge {
namespace {

using Row = std::span<const float>;

Row row_of(const Tensor& matrix, std::int64_t row) {
  const std::int64_t columns = columns_of(matrix);
  return {static_cast<const float*>(matrix.data()) + row * columns,
          static_cast<std::size_t>(columns)};
}

/// A row of logits, as probabilities.
struct Softmax {
  explicit Softmax(Row row)
      : logits(row), likeliest(std::ranges::max_element(row) - row.begin()), peak(row[likeliest]) {
    for (const float logit : logits) {
      total += std::exp(logit - peak);
    }
  }

  [[nodiscard]] double log_total() const { return peak + std::log(total); }
  [[nodiscard]] double surprise(std::int32_t token) const { return log_total() - logits[token]; }

  Row logits;
  std::int64_t likeliest;
  float peak;
  /// Of exp(logit - peak).
  double total = 0;
};

/// The logits are subtracted before they are summed, so that close models lose no digits.
double divergence(const Softmax& p, const Softmax& q) {
  double weighted_gap = 0;
  for (std::size_t token = 0; token < p.logits.size(); ++token) {
    const double gap = double{p.logits[token]} - q.logits[token];
    weighted_gap += std::exp(p.logits[token] - p.peak) * gap;
  }
  return std::max(weighted_gap / p.total - (p.log_total() - q.log_total()), 0.0);
}

struct TokenScore {
  double surprise = 0;
  double reference_surprise = 0;
  double divergence = 0;
  bool matches = false;
};

double percentile_99(std::vector<double> values) {
  const auto place = values.begin() + (std::ssize(values) - 1 - std::ssize(values) / 100);
  std::ranges::nth_element(values, place);
  return *place;
}

}  // namespace

void TokenScores::add(std::span<const std::int32_t> targets, const Tensor& logits,
                      const std::optional<Tensor>& reference) {
  std::vector<TokenScore> scores(targets.size());
  const Workload rows = {.items = std::ssize(targets), .item_cost = columns_of(logits)};
  parallel_for(rows, [&](std::int64_t row) {
    const Softmax q(row_of(logits, row));
    TokenScore& score = scores[row];
    score.surprise = q.surprise(targets[row]);
    if (reference) {
      const Softmax p(row_of(*reference, row));
      score.reference_surprise = p.surprise(targets[row]);
      score.divergence = divergence(p, q);
      score.matches = p.likeliest == q.likeliest;
    }
  });
  for (const TokenScore& score : scores) {
    ++tokens_;
    surprise_ += score.surprise;
    if (reference) {
      reference_surprise_ += score.reference_surprise;
      matches_ += score.matches ? 1 : 0;
      divergences_.push_back(score.divergence);
    }
  }
}

double TokenScores::perplexity() const {
  return std::exp(surprise_ / static_cast<double>(tokens_));
}

std::optional<Agreement> TokenScores::agreement() const {
  if (divergences_.empty()) {
    return std::nullopt;
  }
  const auto count = static_cast<double>(tokens_);
  const double mean = std::accumulate(divergences_.begin(), divergences_.end(), 0.0) / count;
  const bool is_sound = std::isfinite(mean);
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  return Agreement{.reference_perplexity = std::exp(reference_surprise_ / count),
                   .divergence = mean,
                   .divergence_p99 = is_sound ? percentile_99(divergences_) : kNaN,
                   .top1 = is_sound ? static_cast<double>(matches_) / count : kNaN};
}

void RelativeError::add(const Tensor& actual, const Tensor& reference) {
  std::vector<double> errors(rows_of(actual));
  const Workload rows = {.items = rows_of(actual), .item_cost = columns_of(actual)};
  parallel_for(rows, [&](std::int64_t row) {
    const Row values = row_of(actual, row);
    const Row expected = row_of(reference, row);
    double difference = 0;
    double length = 0;
    for (std::size_t column = 0; column < values.size(); ++column) {
      const double gap = double{values[column]} - expected[column];
      difference += gap * gap;
      length += double{expected[column]} * expected[column];
    }
    // A padding token's embedding may be all zeros.
    errors[row] = length == 0 ? 0 : std::sqrt(difference / length);
  });
  sum_ = std::accumulate(errors.begin(), errors.end(), sum_);
  rows_ += std::ssize(errors);
}

}  // namespace narrowgauge
