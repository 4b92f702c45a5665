#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/tensor.h"

// From logits to the figures that compare models. Logarithms are natural.
namespace narrowgauge {

/// Over all predicted tokens, against a reference's distribution P, of a model's Q.
struct Agreement {
  double reference_perplexity = 0;
  /// The mean of KL(P || Q).
  double divergence = 0;
  /// What one token in a hundred exceeds.
  double divergence_p99 = 0;
  /// The share of tokens where both find the same one likeliest.
  double top1 = 0;
};

/// Logits that are not finite make its figures NaN.
class TokenScores {
 public:
  /// Logits are dense fp32 `[targets, vocabulary]` on the host. Either every call has a reference,
  /// or none.
  void add(std::span<const std::int32_t> targets, const Tensor& logits,
           const std::optional<Tensor>& reference = {});

  [[nodiscard]] std::int64_t tokens() const { return tokens_; }
  [[nodiscard]] double perplexity() const;
  [[nodiscard]] std::optional<Agreement> agreement() const;

 private:
  std::int64_t tokens_ = 0;
  std::int64_t matches_ = 0;
  double surprise_ = 0;
  double reference_surprise_ = 0;
  std::vector<double> divergences_;
};

/// The mean over rows of the length of their difference, relative to the reference's. By the row,
/// since a few tokens have hidden states so long that they would drown all others.
class RelativeError {
 public:
  /// Dense fp32 matrices on the host.
  void add(const Tensor& actual, const Tensor& reference);

  [[nodiscard]] double mean() const { return sum_ / static_cast<double>(rows_); }

 private:
  double sum_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace narrowgauge
