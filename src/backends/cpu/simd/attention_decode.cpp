#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/attention_variant.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/tile.h"

// Attention for one new token per sequence, which is bound by reading the cache. A task reads a
// range of one key/value head, once for all the query heads of its group; the ranges are merged
// afterwards. Their edges depend on the sequence's length alone.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr std::int64_t kMinRangeKeys = 256;
constexpr std::int64_t kMaxRanges = 32;

/// The run of keys that a token sees, cut at multiples of `kMaxBlockKeys`.
class KeyRanges {
 public:
  explicit KeyRanges(const KeyRun& run)
      : first_(run.begin),
        end_(run.end),
        origin_(first_ - first_ % kMaxBlockKeys),
        keys_(std::max(kMinRangeKeys,
                       round_up(ceil_div(end_ - origin_, kMaxRanges), kMaxBlockKeys))) {}

  /// For any token of the problem.
  [[nodiscard]] static std::int64_t max_count(const Attend::Problem& problem) {
    const std::int64_t keys =
        std::min(problem.batch.max_keys, problem.max_seen_keys() + kMaxBlockKeys - 1);
    return std::min(kMaxRanges, ceil_div(keys, kMinRangeKeys));
  }

  [[nodiscard]] std::int64_t count() const { return ceil_div(end_ - origin_, keys_); }
  [[nodiscard]] std::int64_t begin(std::int64_t range) const {
    return std::max(first_, origin_ + range * keys_);
  }
  [[nodiscard]] std::int64_t end(std::int64_t range) const {
    return std::min(end_, begin(range + 1));
  }

 private:
  std::int64_t first_;
  std::int64_t end_;
  std::int64_t origin_;
  /// Of a whole range.
  std::int64_t keys_;
};

/// A query head's running softmax over one range.
struct alignas(kCacheLine) Partial {
  /// Not yet divided by `sum`.
  std::array<float, Heads::kMaxSize> output;
  float maximum;
  float sum;
};

/// What a task keeps for each query head.
struct alignas(kCacheLine) HeadState {
  /// Already scaled.
  std::array<float, Heads::kMaxSize> query;
  std::array<float, kMaxBlockKeys> scores;
  /// By how much the last block shrank all earlier weights.
  float factor;
  std::int32_t bias_origin;
  /// The current block's `BlockPattern`.
  std::uint64_t pattern;
};

struct DecodeBuffers {
  KeyBlockBuffer keys;
  KeyBlockBuffer values;
};

/// Lane i is the sum of the lanes of vector i.
HWY_INLINE Floats sum_each(std::array<Floats, kLanes>& vectors) {
  NARROWGAUGE_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    NARROWGAUGE_UNROLL
    for (std::int64_t index = 0; index < count; ++index) {
      const Floats low = vectors[2 * index];
      const Floats high = vectors[2 * index + 1];
      vectors[index] = hn::ConcatEven(kF32, high, low) + hn::ConcatOdd(kF32, high, low);
    }
  }
  return vectors[0];
}

/// The dot products of a query with a vector's worth of keys.
HWY_INLINE Floats dot_keys(const float* query, const float* keys, std::int64_t size) {
  std::array<Floats, kLanes> sums;
  NARROWGAUGE_UNROLL
  for (Floats& sum : sums) {
    sum = splat(0.0F);
  }
  for (std::int64_t channel = 0; channel < size; channel += kLanes) {
    const Floats part = load(query + channel);
    NARROWGAUGE_UNROLL
    for (std::int64_t key = 0; key < kLanes; ++key) {
      sums[key] = hn::MulAdd(part, load(keys + key * size + channel), sums[key]);
    }
  }
  return sum_each(sums);
}

/// Turns a head's first `count` scores into weights.
void soften_scores(HeadState& head, std::int64_t count, Partial& partial) {
  Floats maxima = splat(partial.maximum);
  for (std::int64_t key = 0; key < count; key += kLanes) {
    maxima = hn::Max(maxima, load(&head.scores[key]));
  }
  const float maximum = max_of(maxima);
  Floats sums = splat(0.0F);
  for (std::int64_t key = 0; key < count; key += kLanes) {
    const Floats weights = exp_of_negative(load(&head.scores[key]) - splat(maximum));
    store(weights, &head.scores[key]);
    sums += weights;
  }
  head.factor = hn::GetLane(exp_of_negative(splat(partial.maximum - maximum)));
  partial.maximum = maximum;
  partial.sum = partial.sum * head.factor + sum_of(sums);
}

class Decoding {
 public:
  [[nodiscard]] static std::int64_t scratch_bytes(const Attend::Problem& problem, int threads) {
    return threads * thread_bytes(problem) + problem.batch.tokens * KeyRanges::max_count(problem) *
                                                 problem.heads.query *
                                                 std::int64_t{sizeof(Partial)};
  }

  Decoding(const Attend::Problem& problem, const Attend::Operands& operands,
           const Execution& execution)
      : problem_(problem),
        operands_(operands),
        threads_(execution.hardware.processors),
        size_(padded_size(problem)),
        scratch_(execution.scratch),
        partials_(reinterpret_cast<Partial*>(scratch_ + threads_ * thread_bytes(problem))) {}

  void run() const {
    const std::int64_t heads = problem_.heads.key_value;
    const std::int64_t ranges = KeyRanges::max_count(problem_);
    const std::int64_t tokens = problem_.batch.tokens;
    parallel_for(threads_, tokens * ranges * heads, [&](std::int64_t task, int thread) {
      attend({.token = task / heads / ranges, .range = task / heads % ranges, .head = task % heads},
             scratch_ + thread * thread_bytes(problem_));
    });
    parallel_stream(threads_, tokens, [&](std::int64_t token) {
      for (std::int64_t head = 0; head < problem_.heads.query; ++head) {
        merge(token, head);
      }
    });
  }

 private:
  struct Task {
    std::int64_t token = 0;
    std::int64_t range = 0;
    /// A key/value head.
    std::int64_t head = 0;
  };

  /// A task under way.
  struct Work {
    Task task;
    /// Of its token, within the sequence.
    std::int64_t index = 0;
    DecodeBuffers* buffers = nullptr;
    /// Both have one for each head of the group.
    std::span<HeadState> heads;
    Partial* results = nullptr;
  };

  [[nodiscard]] static std::int64_t thread_bytes(const Attend::Problem& problem) {
    return std::int64_t{sizeof(DecodeBuffers)} +
           problem.heads.group() * std::int64_t{sizeof(HeadState)};
  }

  [[nodiscard]] KeyRanges ranges_of(std::int64_t token) const {
    return KeyRanges(run_of(problem_.mask, operands_, token));
  }

  /// One for each query head.
  [[nodiscard]] Partial* partials(std::int64_t token, std::int64_t range) const {
    return partials_ + (token * KeyRanges::max_count(problem_) + range) * problem_.heads.query;
  }

  void attend(const Task& task, std::byte* scratch) const {
    const KeyRanges ranges = ranges_of(task.token);
    const KeyRun run = {.begin = ranges.begin(task.range), .end = ranges.end(task.range)};
    if (run.begin >= run.end) {
      return;
    }
    const std::int64_t group = problem_.heads.group();
    auto* buffers = reinterpret_cast<DecodeBuffers*>(scratch);
    const Work work = {
        .task = task,
        .index = index_in_sequence(operands_.batch, task.token),
        .buffers = buffers,
        .heads = {reinterpret_cast<HeadState*>(buffers + 1), static_cast<std::size_t>(group)},
        .results = partials(task.token, task.range) + task.head * group};
    for (std::int64_t head = 0; head < group; ++head) {
      start(work, head);
    }
    if (task.range == 0) {
      add_keys(work, sinks_before(problem_.mask, run));
    }
    add_keys(work, run);
  }

  void add_keys(const Work& work, const KeyRun& run) const {
    const BatchTables& batch = operands_.batch;
    const PagedHead paged(problem_, batch, batch.sequence_of[work.task.token], work.task.head);
    // Keys are read in whole vectors, which stay within the page if they begin at such a multiple.
    for (std::int64_t first = run.begin - run.begin % kLanes; first < run.end;
         first = block_end(problem_, first)) {
      const std::int64_t count = std::min(block_end(problem_, first), run.end) - first;
      if (!find_patterns(work, {.begin = first, .end = first + count})) {
        continue;
      }
      const std::int64_t unseen = std::max<std::int64_t>(0, run.begin - first);
      const std::byte* key_rows = operands_.cache.keys + paged.offset(first);
      const std::byte* value_rows = operands_.cache.values + paged.offset(first);
      const std::byte* next_keys =
          operands_.cache.keys + paged.offset(std::min(first + count, run.end - 1));

      const float* block = as_float_rows(problem_, key_rows, count, work.buffers->keys);
      for (std::int64_t key = 0; key < count; key += kLanes) {
        prefetch(value_rows, key * paged.row_bytes(), kLanes * paged.row_bytes());
        prefetch(next_keys, key * paged.row_bytes(), kLanes * paged.row_bytes());
        for (HeadState& head : work.heads) {
          const Floats scores = capped(dot_keys(head.query.data(), block + key * size_, size_));
          store(first_lanes(count - key, scores, -kInfinity), &head.scores[key]);
        }
      }
      for (std::int64_t head = 0; head < std::ssize(work.heads); ++head) {
        add_bias(work.heads[head], work.index, {.begin = first, .end = first + count});
        apply_pattern(work.heads[head], count);
        std::fill_n(work.heads[head].scores.begin(), unseen, -kInfinity);
        soften_scores(work.heads[head], count, work.results[head]);
      }
      add_values(work.heads,
                 {as_float_rows(problem_, value_rows, count, work.buffers->values),
                  static_cast<std::size_t>(count * size_)},
                 unseen, work.results);
    }
  }

  /// Returns whether they let anything through.
  [[nodiscard]] bool find_patterns(const Work& work, const KeyRun& keys) const {
    if (!problem_.mask.has_pattern()) {
      return true;
    }
    const BlockPattern pattern(problem_.mask, operands_, keys);
    std::uint64_t any = 0;
    for (std::int64_t head = 0; head < std::ssize(work.heads); ++head) {
      work.heads[head].pattern = pattern.of(work.task.token, query_head(work, head));
      any |= work.heads[head].pattern;
    }
    return any != 0;
  }

  [[nodiscard]] static std::int64_t query_head(const Work& work, std::int64_t head_in_group) {
    return work.task.head * std::ssize(work.heads) + head_in_group;
  }

  [[nodiscard]] HWY_INLINE Floats capped(Floats scores) const {
    return problem_.score.softcap ? soft_capped(scores, *problem_.score.softcap) : scores;
  }

  void add_bias(HeadState& head, std::int64_t index, const KeyRun& keys) const {
    if (problem_.score.bias == Score::Bias::none) {
      return;
    }
    for (std::int64_t key = keys.begin; key < keys.end; key += kLanes) {
      float* scores = &head.scores[key - keys.begin];
      const Pairs pairs = {.origins = splat(head.bias_origin),
                           .queries = splat(static_cast<std::int32_t>(index)),
                           .keys = hn::Iota(kI32, static_cast<std::int32_t>(key))};
      store(with_bias(load(scores), problem_.score.bias, operands_.score, pairs), scores);
    }
  }

  void apply_pattern(HeadState& head, std::int64_t count) const {
    if (!problem_.mask.has_pattern()) {
      return;
    }
    const Ints lane_bits = splat(1) << hn::Iota(kI32, 0);
    for (std::int64_t key = 0; key < count; key += kLanes) {
      const Ints words = splat(static_cast<std::int32_t>(head.pattern >> key));
      store(where_set(load(&head.scores[key]), words, lane_bits), &head.scores[key]);
    }
  }

  void start(const Work& work, std::int64_t head_in_group) const {
    HeadState& head = work.heads[head_in_group];
    Partial& partial = work.results[head_in_group];
    const std::int64_t number = query_head(work, head_in_group);
    widen(head_of(problem_, operands_.queries, work.task.token, number), head.query.data(), size_);
    const Floats scale = splat(static_cast<float>(problem_.score.scale_at(work.index)));
    for (std::int64_t channel = 0; channel < size_; channel += kLanes) {
      store(load(&head.query[channel]) * scale, &head.query[channel]);
      store(splat(0.0F), &partial.output[channel]);
    }
    head.bias_origin = bias_origin(problem_.score, operands_.score, number, work.index);
    // A learned sink must count only once.
    const SoftmaxStart softmax = work.task.range == 0
                                     ? softmax_start(problem_.score, operands_.score, number)
                                     : SoftmaxStart{};
    partial.maximum = softmax.maximum;
    partial.sum = softmax.sum;
  }

  /// Leaves out the first `unseen` values, as a weight of zero would not cancel a NaN.
  HWY_NOINLINE void add_values(std::span<const HeadState> heads, std::span<const float> values,
                               std::int64_t unseen, Partial* results) const {
    for (std::int64_t channel = 0; channel < size_; channel += kStripLanes) {
      const StripProduct<float> product = {.rows = std::ssize(heads),
                                           .steps = std::ssize(values) / size_ - unseen,
                                           .left = &heads[0].scores[unseen],
                                           .left_row_stride = sizeof(HeadState) / sizeof(float),
                                           .right = &values[unseen * size_ + channel],
                                           .right_step_stride = size_};
      multiply(product, [&](std::int64_t head, const Strip<float>& sums) {
        scale_and_add(&results[head].output[channel], splat_strip(heads[head].factor), sums);
      });
    }
  }

  void merge(std::int64_t token, std::int64_t head) const {
    const std::int64_t ranges = ranges_of(token).count();
    float maximum = -kInfinity;
    for (std::int64_t range = 0; range < ranges; ++range) {
      maximum = std::max(maximum, partials(token, range)[head].maximum);
    }
    std::array<float, kMaxRanges> factors;
    float sum = 0;
    for (std::int64_t range = 0; range < ranges; ++range) {
      const Partial& partial = partials(token, range)[head];
      factors[range] = hn::GetLane(exp_of_negative(splat(partial.maximum - maximum)));
      sum += partial.sum * factors[range];
    }
    const Numbers output = head_of(problem_, operands_.output, token, head);
    for (std::int64_t channel = 0; channel < output.size(); channel += kLanes) {
      Floats total = splat(0.0F);
      for (std::int64_t range = 0; range < ranges; ++range) {
        const Floats part = load(&partials(token, range)[head].output[channel]);
        total = hn::MulAdd(part, splat(factors[range]), total);
      }
      output.store(channel, total * splat(normaliser(sum)));
    }
  }

  const Attend::Problem& problem_;
  const Attend::Operands& operands_;
  int threads_;
  std::int64_t size_;
  std::byte* scratch_;
  Partial* partials_;
};

class Decode final : public Kernel<Attend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.decode"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.batch.max_new_tokens > 1) {
      return "takes one new token per sequence";
    }
    return std::nullopt;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return Decoding::scratch_bytes(problem, hardware.processors);
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    Decoding(problem, operands, execution).run();
  }
};

}  // namespace

const Kernel<Attend>& attention_decode() {
  static const Decode kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
