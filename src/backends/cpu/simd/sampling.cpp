#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "ops/sampling_noise.h"

// Nothing is sorted. Top-k and top-p each come down to a cutoff, which a bisection over the 32 bits
// of a float finds in as many vectorised passes.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// Floats in order, as consecutive integers.
std::int64_t rank_of(float value) {
  const std::int64_t magnitude = std::bit_cast<std::int32_t>(std::abs(value));
  return value < 0 ? -magnitude : magnitude;
}

float of_rank(std::int64_t rank) {
  const auto magnitude = std::bit_cast<float>(static_cast<std::int32_t>(std::abs(rank)));
  return rank < 0 ? -magnitude : magnitude;
}

class Sampler {
 public:
  /// Per row, for the logits and their masses.
  [[nodiscard]] static std::int64_t scratch_floats(const Sampling::Problem& problem) {
    return 2 * round_up(problem.vocabulary, kStripLanes);
  }

  Sampler(const Sampling::Problem& problem, const float* logits, float* scratch)
      : problem_(problem),
        size_(scratch_floats(problem) / 2),
        logits_(scratch),
        masses_(scratch + size_) {
    const auto source = floats(logits, problem.vocabulary);
    Floats largest = splat(-kInfinity);
    for (std::int64_t token = 0; token < size_; token += kLanes) {
      Floats values = splat(-kInfinity);
      if (token < source.size()) {
        values = first_lanes(source.size() - token, source.load(token), -kInfinity);
        values = hn::IfThenElse(hn::IsNaN(values), splat(-kInfinity), values);
      }
      store(values, logits_ + token);
      largest = hn::Max(largest, values);
    }
    largest_ = max_of(largest);
  }

  [[nodiscard]] std::int64_t pick(const SamplingNoise& noise) const {
    if (largest_ == -kInfinity) {
      return -1;
    }
    if (problem_.temperature == 0 || std::isinf(largest_)) {
      return next_at_least(largest_, 0);
    }
    float cutoff = std::numeric_limits<float>::lowest();
    if (0 < problem_.top_k && problem_.top_k < problem_.vocabulary) {
      const auto ones = [](std::int64_t /*token*/) { return splat(1.0F); };
      cutoff = bisect(cutoff, static_cast<double>(problem_.top_k), ones);
    }
    if (problem_.top_p < 1) {
      compute_masses();
      const auto masses = [this](std::int64_t token) { return load(masses_ + token); };
      cutoff = bisect(cutoff, problem_.top_p * weight_from(cutoff, masses), masses);
    }
    return draw(cutoff, noise);
  }

 private:
  /// The first token from `token` on whose logit is at least `cutoff`, or `size_`.
  [[nodiscard]] std::int64_t next_at_least(float cutoff, std::int64_t token) const {
    for (; token < size_; ++token) {
      while (token + kLanes < size_ && hn::AllFalse(kF32, load(logits_ + token) >= splat(cutoff))) {
        token += kLanes;
      }
      if (logits_[token] >= cutoff) {
        break;
      }
    }
    return token;
  }

  void compute_masses() const {
    for (std::int64_t token = 0; token < size_; token += kLanes) {
      const Floats z = (load(logits_ + token) - splat(largest_)) / splat(problem_.temperature);
      store(exp_of_negative(z), masses_ + token);
    }
  }

  /// The weight of the tokens whose logit is at least `cutoff`.
  template <class Weights>
  [[nodiscard]] double weight_from(float cutoff, const Weights& weights) const {
    // Short runs in fp32 keep counts exact and small masses from being lost.
    constexpr std::int64_t kRun = 32 * kStripLanes;
    const auto kept = [&](std::int64_t token) {
      return hn::IfThenElseZero(load(logits_ + token) >= splat(cutoff), weights(token));
    };
    double total = 0;
    for (std::int64_t first = 0; first < size_; first += kRun) {
      Floats sums = splat(0.0F);
      for (std::int64_t token = first; token < std::min(size_, first + kRun);
           token += kStripLanes) {
        sums += kept(token) + kept(token + kLanes);
      }
      total += sum_of(sums);
    }
    return total;
  }

  /// The highest cutoff that keeps `wanted` weight, or `lowest` if none above it does.
  template <class Weights>
  [[nodiscard]] float bisect(float lowest, double wanted, const Weights& weights) const {
    std::int64_t low = rank_of(lowest);
    std::int64_t high = rank_of(largest_);
    while (low < high) {
      const std::int64_t middle = high - (high - low) / 2;
      if (weight_from(of_rank(middle), weights) >= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return of_rank(low);
  }

  [[nodiscard]] std::int64_t draw(float cutoff, const SamplingNoise& noise) const {
    std::int64_t winner = 0;
    double best = std::numeric_limits<double>::lowest();
    for (std::int64_t token = next_at_least(cutoff, 0); token < size_;
         token = next_at_least(cutoff, token + 1)) {
      const double z = (double{logits_[token]} - largest_) / problem_.temperature;
      // The noise is below -log(1 - u), and the exponent of 1 - u bounds that. This spares nearly
      // every token its two logarithms.
      const auto exponent = (std::bit_cast<std::int64_t>(1 - noise.uniform(token)) >> 52) - 1023;
      if (z - static_cast<double>(exponent) * std::numbers::ln2 < best) {
        continue;
      }
      if (const double score = z + noise.gumbel(token); score > best) {
        best = score;
        winner = token;
      }
    }
    return winner;
  }

  const Sampling::Problem& problem_;
  std::int64_t size_;
  /// With minus infinity for NaN and after the end.
  float* logits_;
  float* masses_;
  float largest_ = 0;
};

class RowSampling final : public Kernel<Sampling> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.rows"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return bytes_of(DType::f32, hardware.processors * Sampler::scratch_floats(problem));
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    auto* scratch = reinterpret_cast<float*>(execution.scratch);
    parallel_for(execution.hardware.processors, problem.rows, [&](std::int64_t row, int thread) {
      const Sampler sampler(problem, operands.logits.row<const float>(row),
                            scratch + thread * Sampler::scratch_floats(problem));
      operands.tokens[row] = static_cast<std::int32_t>(sampler.pick(SamplingNoise(operands, row)));
    });
  }
};

}  // namespace

const Kernel<Sampling>& sampling() {
  static const RowSampling kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
