#include <cmath>
#include <cstring>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/paged_cache.h"
#include "backends/cpu/simd/rotation.h"
#include "backends/cpu/simd/spans.h"
#include "ops/encoding.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A norm subtracts the one and multiplies by the other.
struct Statistics {
  float centre = 0;
  float inverse_deviation = 1;
};

/// Of `count` channels, over which `sum(term)` adds up a term.
template <class Sum>
HWY_INLINE Statistics statistics_of(const HeadNorm& norm, std::int64_t count, const Sum& sum) {
  const auto size = static_cast<float>(count);
  const float centre = norm.kind == NormKind::layer ? sum([&](Floats x) { return x; }) / size : 0;
  const float squares = sum([=](Floats x) { return (x - splat(centre)) * (x - splat(centre)); });
  return {.centre = centre, .inverse_deviation = 1 / std::sqrt(squares / size + norm.epsilon)};
}

/// The queries, the keys or the values of one token.
struct Part {
  const std::byte* source = nullptr;
  std::int64_t heads = 0;
  std::int64_t size = 0;
  /// Null for a step that it skips.
  const HeadNormTables* norm = nullptr;
  const Turn* turn = nullptr;
};

/// Takes the heads of a part through their steps, one head at a time.
class HeadSteps {
 public:
  HeadSteps(const CacheAppend::Problem& problem, const Part& part)
      : problem_(problem),
        part_(part),
        norm_(part.norm != nullptr ? problem.norm : std::nullopt),
        head_bytes_(part.size * element_bytes(problem.dtype)) {
    if (norm_ && norm_->span == HeadNorm::Span::all_heads) {
      shared_ = statistics_of(*norm_, part.heads * part.size, [&](const auto& term) {
        float sum = 0;
        for (std::int64_t head = 0; head < part.heads; ++head) {
          sum += sum_over(read_clipped(head), term);
        }
        return sum;
      });
    }
  }

  /// In the activations' type. `target` may be the head itself.
  void write(std::int64_t head, std::byte* target) {
    if (norm_ || problem_.clip) {
      write_floats(prepare(head), problem_.dtype, target);
      return;
    }
    if (target != source(head)) {
      std::memcpy(target, source(head), head_bytes_);
    }
    turn(target, problem_.dtype);
  }

  /// As the cache's codes. `scale` is written if it is the token's own, and otherwise read.
  void write_codes(std::int64_t head, std::byte* target, float& scale) {
    const DType codes = problem_.cache.element(problem_.dtype);
    const std::span channels = prepare(head);
    Encoding encoding;
    if (problem_.cache.token_scales) {
      encoding = computed_encoding(codes, largest_magnitude(channels));
      scale = encoding.scale;
    } else {
      encoding.multiplier = 1 / scale;
    }
    update_each(channels, [=](Floats x, std::int64_t) { return x * splat(encoding.multiplier); });
    write_floats(channels, codes, target);
  }

 private:
  [[nodiscard]] const std::byte* source(std::int64_t head) const {
    return part_.source + head * head_bytes_;
  }

  std::span<float> read_clipped(std::int64_t head) {
    const std::span channels = std::span(buffer_).first(part_.size);
    read_floats(source(head), problem_.dtype, channels);
    if (problem_.clip) {
      update_each(channels, [bound = *problem_.clip](Floats x, std::int64_t) {
        return no_more_than(bound, no_less_than(-bound, x));
      });
    }
    return channels;
  }

  std::span<float> prepare(std::int64_t head) {
    const std::span channels = read_clipped(head);
    if (norm_) {
      normalise(channels, *norm_, head);
    }
    turn(std::as_writable_bytes(channels).data(), DType::f32);
    return channels;
  }

  void normalise(std::span<float> channels, const HeadNorm& norm, std::int64_t head) const {
    const auto sum = [&](const auto& term) { return sum_over(channels, term); };
    const Statistics statistics = shared_ ? *shared_ : statistics_of(norm, part_.size, sum);
    const std::int64_t first = norm.span == HeadNorm::Span::head ? 0 : head * part_.size;
    const Numbers weight = floats(part_.norm->weight, first + part_.size);
    const Numbers bias = floats(part_.norm->bias, first + part_.size);
    const bool has_weight = part_.norm->weight != nullptr;
    const bool has_bias = part_.norm->bias != nullptr;
    update_each(channels, [=](Floats x, std::int64_t channel) {
      Floats normed = (x - splat(statistics.centre)) * splat(statistics.inverse_deviation);
      if (has_weight) {
        normed *= weight.load(first + channel);
      }
      return has_bias ? normed + bias.load(first + channel) : normed;
    });
  }

  void turn(std::byte* head, DType type) const {
    if (part_.turn != nullptr) {
      part_.turn->apply(Numbers(head, type, part_.size));
    }
  }

  const CacheAppend::Problem& problem_;
  Part part_;
  std::optional<HeadNorm> norm_;
  std::int64_t head_bytes_;
  /// Of a norm over all heads.
  std::optional<Statistics> shared_;
  alignas(kCacheLine) std::array<float, Heads::kMaxLatentSize + kSpanSlack> buffer_;
};

class TokenTask {
 public:
  TokenTask(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
            std::int64_t token)
      : problem_(problem), operands_(operands), token_(token), turn_(problem, operands, token) {}

  void run() const {
    if (problem_.parts != CacheAppend::Parts::keys_and_values) {
      prepare_queries();
    }
    if (problem_.parts != CacheAppend::Parts::queries) {
      append_keys_and_values();
    }
  }

 private:
  void prepare_queries() const {
    const Heads& heads = problem_.heads;
    HeadSteps steps(problem_, {.source = operands_.queries.row(token_),
                               .heads = heads.query,
                               .size = heads.size,
                               .norm = &operands_.query_norm,
                               .turn = &turn_});
    const std::int64_t head_bytes = heads.size * element_bytes(problem_.dtype);
    for (std::int64_t head = 0; head < heads.query; ++head) {
      steps.write(head, operands_.prepared_queries.row(token_) + head * head_bytes);
    }
  }

  void append_keys_and_values() const {
    const Heads& heads = problem_.heads;
    const CachePages& cache = operands_.cache;
    const Part keys = {.source = operands_.keys.row(token_),
                       .heads = heads.key_value,
                       .size = heads.size,
                       .norm = &operands_.key_norm,
                       .turn = &turn_};
    append(keys, cache.keys, cache.key_scales);
    if (!problem_.cache.latent) {
      const Part values = {.source = operands_.values.row(token_),
                           .heads = heads.key_value,
                           .size = heads.value_size()};
      append(values, cache.values, cache.value_scales);
    }
  }

  void append(const Part& part, std::byte* pool, float* scales) const {
    const BatchTables& batch = operands_.batch;
    const CacheFormat& format = problem_.cache;
    const std::int64_t index = index_in_sequence(batch, token_);
    const std::int64_t row_bytes = part.size * element_bytes(format.element(problem_.dtype));
    HeadSteps steps(problem_, part);
    for (std::int64_t head = 0; head < part.heads; ++head) {
      const std::int64_t slot =
          PagedHead(problem_, batch, batch.sequence_of[token_], head).slot(index);
      if (format.codes) {
        steps.write_codes(head, pool + slot * row_bytes, scales[format.token_scales ? slot : head]);
      } else {
        steps.write(head, pool + slot * row_bytes);
      }
    }
  }

  const CacheAppend::Problem& problem_;
  const CacheAppend::Operands& operands_;
  std::int64_t token_;
  Turn turn_;
};

class TokenAppend final : public Kernel<CacheAppend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.tokens"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.tokens,
                    [&](std::int64_t token) { TokenTask(problem, operands, token).run(); });
  }
};

}  // namespace

const Kernel<CacheAppend>& cache_append() {
  static const TokenAppend kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
