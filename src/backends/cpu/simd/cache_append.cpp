#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/paged_cache.h"
#include "backends/cpu/simd/spans.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// What happens to each query head and key head of one token, which all share its turn.
class HeadSteps {
 public:
  HeadSteps(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
            std::int64_t token)
      : problem_(problem), pairs_(problem.rotation.pairs()) {
    const Rotation& rotation = problem.rotation;
    const BatchTables& batch = operands.batch;
    for (std::int64_t pair = 0; pair < pairs_; ++pair) {
      const float frequency = rotation.frequency(operands.rotation.frequencies, pair,
                                                 batch.lengths[batch.sequence_of[token]]);
      const float angle = static_cast<float>(batch.positions[token]) * frequency;
      cosines_[pair] = rotation.amplitude * std::cos(angle);
      sines_[pair] = rotation.amplitude * std::sin(angle);
    }
  }

  void apply(std::byte* head, const float* norm_weight) const {
    const std::int64_t size = problem_.heads.size;
    if (!problem_.norm) {
      rotate(Numbers(head, problem_.dtype, size));
      return;
    }
    std::array<float, Heads::kMaxSize + kSpanSlack> buffer;
    const std::span channels = std::span(buffer).first(size);
    read_floats(head, problem_.dtype, channels);
    normalise(channels, *problem_.norm, floats(norm_weight, size));
    rotate(Numbers(std::as_writable_bytes(channels).data(), DType::f32, size));
    write_floats(channels, problem_.dtype, head);
  }

 private:
  static void normalise(std::span<float> channels, const HeadNorm& norm,
                        const Numbers<const std::byte>& weights) {
    const float squares = sum_over(channels, [&](Floats x) { return x * x; });
    const float factor =
        1 / std::sqrt(squares / static_cast<float>(channels.size()) + norm.epsilon);
    update_each(channels, [=](Floats x, std::int64_t channel) {
      return x * splat(factor) * weights.load(channel);
    });
  }

  void rotate(const Numbers<std::byte>& head) const {
    const Numbers first = head.slice(0, pairs_);
    const Numbers second = head.slice(pairs_, pairs_);
    for (std::int64_t pair = 0; pair < pairs_; pair += kLanes) {
      const Floats x = first.load(pair);
      const Floats y = second.load(pair);
      const Floats cosine = load(&cosines_[pair]);
      const Floats sine = load(&sines_[pair]);
      first.store(pair, x * cosine - y * sine);
      second.store(pair, y * cosine + x * sine);
    }
  }

  const CacheAppend::Problem& problem_;
  std::int64_t pairs_;
  std::array<float, Heads::kMaxSize / 2> cosines_ = {};
  std::array<float, Heads::kMaxSize / 2> sines_ = {};
};

class TokenAppend final : public Kernel<CacheAppend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.tokens"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.tokens,
                    [&](std::int64_t token) { run_token(problem, operands, token); });
  }

 private:
  static void run_token(const Problem& problem, const Operands& operands, std::int64_t token) {
    const Heads& heads = problem.heads;
    const std::int64_t head_bytes = bytes_of(problem.dtype, heads.size);
    std::byte* queries = operands.queries.row(token);
    const std::byte* keys = queries + heads.query * head_bytes;
    const std::byte* values = keys + heads.key_value * head_bytes;

    const HeadSteps steps(problem, operands, token);
    for (std::int64_t head = 0; head < heads.query; ++head) {
      steps.apply(queries + head * head_bytes, operands.query_norm.weight);
    }
    for (std::int64_t head = 0; head < heads.key_value; ++head) {
      const PagedHead paged(problem, operands.batch, operands.batch.sequence_of[token], head);
      const std::int64_t slot = paged.offset(index_in_sequence(operands.batch, token));
      std::memcpy(operands.cache.keys + slot, keys + head * head_bytes, head_bytes);
      std::memcpy(operands.cache.values + slot, values + head * head_bytes, head_bytes);
      steps.apply(operands.cache.keys + slot, operands.key_norm.weight);
    }
  }
};

}  // namespace

const Kernel<CacheAppend>& cache_append() {
  static const TokenAppend kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
