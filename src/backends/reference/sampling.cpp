#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/sampling_noise.h"

namespace narrowgauge::reference {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// The smallest logit that top-k and top-p keep. The largest logit must be finite.
float cutoff(const Sampling::Problem& problem, std::vector<float> logits) {
  std::ranges::sort(logits, std::greater());
  if (0 < problem.top_k && problem.top_k < problem.vocabulary) {
    const float kth = logits[problem.top_k - 1];
    std::erase_if(logits, [&](float logit) { return logit < kth; });
  }
  if (problem.top_p >= 1) {
    return logits.back();
  }

  std::vector<double> masses;
  masses.reserve(logits.size());
  for (const double logit : logits) {
    masses.push_back(std::exp((logit - logits.front()) / problem.temperature));
  }
  const double wanted = problem.top_p * std::accumulate(masses.begin(), masses.end(), 0.0);
  double held = 0;
  for (std::size_t rank = 0; rank < logits.size(); ++rank) {
    held += masses[rank];
    if (held >= wanted) {
      return logits[rank];
    }
  }
  return logits.back();
}

std::int32_t pick(const Sampling::Problem& problem, const std::vector<float>& logits,
                  const SamplingNoise& noise) {
  const auto largest = std::ranges::max_element(logits);
  if (*largest == kMinusInfinity) {
    return -1;
  }
  auto winner = static_cast<std::int32_t>(largest - logits.begin());
  if (problem.temperature == 0 || std::isinf(*largest)) {
    return winner;
  }

  const float smallest_kept = cutoff(problem, logits);
  double best = std::numeric_limits<double>::lowest();
  for (std::int32_t token = 0; token < problem.vocabulary; ++token) {
    const double logit = logits[token];
    const double score = (logit - *largest) / problem.temperature + noise.gumbel(token);
    if (logit >= smallest_kept && score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

void compute(const Sampling::Problem& problem, const Sampling::Operands& operands, int threads) {
  const Workload rows = {
      .items = problem.rows, .item_cost = problem.vocabulary, .threads = threads};
  parallel_for(rows, [&](std::int64_t row) {
    std::vector<float> logits = read(operands.logits.row(row), DType::f32, problem.vocabulary);
    std::ranges::replace_if(
        logits, [](float logit) { return std::isnan(logit); }, kMinusInfinity);
    operands.tokens[row] = pick(problem, logits, SamplingNoise(operands, row));
  });
}

}  // namespace narrowgauge::reference
