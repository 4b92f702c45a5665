#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/paged_cache.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// The turn of one position, which all heads share.
class Turn {
 public:
  Turn(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
       std::int64_t token)
      : pairs_(problem.rotation.width / 2) {
    for (std::int64_t pair = 0; pair < pairs_; ++pair) {
      const auto position = static_cast<float>(operands.batch.positions[token]);
      const float angle = position * operands.frequencies[pair];
      cosines_[pair] = std::cos(angle);
      sines_[pair] = std::sin(angle);
    }
  }

  void apply(const Numbers<std::byte>& head) const {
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

 private:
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
    std::byte* queries = operands.qkv.row(token);
    const std::byte* keys = queries + heads.query * head_bytes;
    const std::byte* values = keys + heads.key_value * head_bytes;

    const Turn turn(problem, operands, token);
    for (std::int64_t head = 0; head < heads.query; ++head) {
      turn.apply(Numbers(queries + head * head_bytes, problem.dtype, heads.size));
    }
    for (std::int64_t head = 0; head < heads.key_value; ++head) {
      const PagedHead paged(problem, operands.batch, operands.batch.sequence_of[token], head);
      const std::int64_t slot = paged.offset(index_in_sequence(operands.batch, token));
      std::memcpy(operands.cache.keys + slot, keys + head * head_bytes, head_bytes);
      std::memcpy(operands.cache.values + slot, values + head * head_bytes, head_bytes);
      turn.apply(Numbers(operands.cache.keys + slot, problem.dtype, heads.size));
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
