#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/attention_variant.h"
#include "backends/cpu/simd/decode_products.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/spans.h"

// Attention for one new token per sequence, which is bound by reading the cache. A task reads a
// range of one key/value head, once for all the query heads of its group; the ranges are merged
// afterwards. Their edges depend on the sequence's length alone.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr std::int64_t kMinRangeKeys = 128;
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

struct DecodeBuffers {
  BlockBuffer keys;
  BlockBuffer values;
};

/// The results of ranges, in scratch. Those of a token's heads for one range are consecutive.
class Partials {
 public:
  [[nodiscard]] static std::int64_t bytes(const Attend::Problem& problem) {
    return sums_bytes(problem) + count(problem) * std::int64_t{sizeof(Softmax)};
  }

  Partials(const Attend::Problem& problem, std::byte* memory)
      : heads_(problem.heads.query),
        ranges_(KeyRanges::max_count(problem)),
        size_(padded(problem.heads.value_size())),
        sums_(reinterpret_cast<float*>(memory)),
        softmaxes_(reinterpret_cast<Softmax*>(memory + sums_bytes(problem))) {}

  [[nodiscard]] std::span<float> sums(const QueryId& query, std::int64_t range) const {
    return {sums_ + index(query, range) * size_, static_cast<std::size_t>(size_)};
  }

  [[nodiscard]] Softmax& softmax(const QueryId& query, std::int64_t range) const {
    return softmaxes_[index(query, range)];
  }

 private:
  [[nodiscard]] static std::int64_t count(const Attend::Problem& problem) {
    return problem.batch.tokens * KeyRanges::max_count(problem) * problem.heads.query;
  }

  [[nodiscard]] static std::int64_t sums_bytes(const Attend::Problem& problem) {
    return count(problem) * padded(problem.heads.value_size()) * std::int64_t{sizeof(float)};
  }

  [[nodiscard]] std::int64_t index(const QueryId& query, std::int64_t range) const {
    return (query.token * ranges_ + range) * heads_ + query.head;
  }

  std::int64_t heads_;
  std::int64_t ranges_;
  std::int64_t size_;
  float* sums_;
  Softmax* softmaxes_;
};

/// Turns a head's scores into weights.
void soften(HeadState& head, std::span<float> scores) {
  Softmax& softmax = head.softmax;
  Floats maxima = splat(softmax.maximum);
  for (std::int64_t key = 0; key < std::ssize(scores); key += kLanes) {
    maxima = hn::Max(maxima, load(&scores[key]));
  }
  head.factor = softmax.raise_to(max_of(maxima));
  Floats sums = splat(0.0F);
  update_each(scores, [&, maximum = softmax.maximum](Floats x, std::int64_t) {
    const Floats weights = exp_of_negative(x - splat(maximum));
    sums += weights;
    return weights;
  });
  softmax.sum += sum_of(sums);
}

/// Multiplies scores or weights by their tokens' scales, if there are any.
void scale_by_key(std::span<float> scores, const float* scales) {
  if (scales != nullptr) {
    update_each(scores, [=](Floats x, std::int64_t key) { return x * load(scales + key); });
  }
}

struct RangeId {
  std::int64_t token = 0;
  std::int64_t range = 0;
  std::int64_t key_value_head = 0;
};

class RangeTask {
 public:
  [[nodiscard]] static std::int64_t scratch_bytes(const Attend::Problem& problem) {
    return std::int64_t{sizeof(DecodeBuffers)} +
           problem.heads.group() * std::int64_t{sizeof(HeadState)};
  }

  RangeTask(const Attend::Problem& problem, const Attend::Operands& operands, const RangeId& id,
            std::byte* scratch)
      : problem_(problem),
        operands_(operands),
        id_(id),
        index_(index_in_sequence(operands.batch, id.token)),
        paged_(problem, operands.batch, operands.batch.sequence_of[id.token], id.key_value_head),
        keys_(HeadPool::keys(problem, operands.cache, id.key_value_head)),
        values_(HeadPool::values(problem, operands.cache, id.key_value_head)),
        buffers_(*reinterpret_cast<DecodeBuffers*>(scratch)),
        heads_(reinterpret_cast<HeadState*>(scratch + sizeof(DecodeBuffers)),
               problem.heads.group()) {}

  void run(const Partials& partials) const {
    const KeyRanges ranges(run_of(problem_.mask, operands_, id_.token));
    const KeyRun run = {.begin = ranges.begin(id_.range), .end = ranges.end(id_.range)};
    if (run.begin >= run.end) {
      return;
    }
    for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
      start(heads_[head], query_of(head), partials.sums(query_of(head), id_.range));
    }
    if (id_.range == 0) {
      add_run(sinks_before(problem_.mask, run));
    }
    add_run(run);
    for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
      partials.softmax(query_of(head), id_.range) = heads_[head].softmax;
    }
  }

 private:
  [[nodiscard]] QueryId query_of(std::int64_t head_in_group) const {
    return {.token = id_.token, .head = id_.key_value_head * std::ssize(heads_) + head_in_group};
  }

  void start(HeadState& head, const QueryId& query, std::span<float> sums) const {
    const auto scale = static_cast<float>(problem_.score.scale_at(index_) * keys_.factor());
    read_query(problem_, operands_.queries, query, scale, head.query);
    std::ranges::fill(sums, 0.0F);
    head.sums = sums.data();
    head.softmax = {};
    head.bias_origin = bias_origin(problem_.score, operands_.score, query.head, index_);
  }

  void add_run(const KeyRun& run) const {
    // Keys are read in whole vectors, which stay within the page if they begin at such a multiple.
    for (std::int64_t first = run.begin - run.begin % kLanes; first < run.end;
         first = block_end(problem_, first)) {
      const KeyRun block = {.begin = first, .end = std::min(block_end(problem_, first), run.end)};
      if (find_patterns(block)) {
        add_block(block, run);
      }
    }
  }

  /// Returns whether they let anything through.
  [[nodiscard]] bool find_patterns(const KeyRun& block) const {
    if (!problem_.mask.has_pattern()) {
      return true;
    }
    const BlockPattern pattern(problem_.mask, operands_, block);
    std::uint64_t any = 0;
    for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
      heads_[head].pattern = pattern.of(id_.token, query_of(head).head);
      any |= heads_[head].pattern;
    }
    return any != 0;
  }

  void add_block(const KeyRun& block, const KeyRun& run) const {
    const BlockKeys seen = {.begin = std::max<std::int64_t>(0, run.begin - block.begin),
                            .end = block.end - block.begin};
    const std::int64_t slot = paged_.slot(block.begin);
    const bool is_latent = problem_.cache.latent;
    const CacheRows keys = readable(keys_.rows_from(slot), seen.end, buffers_.keys);
    const CacheRows stored_values = values_.rows_from(slot);

    // Memory stays busy: the values arrive during the first product, the next keys in the second.
    for (std::int64_t key = 0; key < seen.end; key += kLanes) {
      if (!is_latent) {
        prefetch(stored_values.row(key), 0, kLanes * stored_values.row_bytes);
      }
      score_keys(heads_, keys, key);
    }
    for (HeadState& head : heads_) {
      const std::span scores = std::span(head.scores).first(round_up(seen.end, kLanes));
      scale_by_key(scores, keys_.scales_from(slot));
      shape_scores(head, scores, block.begin);
      hide_scores(head, scores, seen);
      soften(head, scores);
      scale_by_key(scores, values_.scales_from(slot));
    }

    const CacheRows values = is_latent ? keys : readable(stored_values, seen.end, buffers_.values);
    const CacheRows next_keys = keys_.rows_from(paged_.slot(std::min(block.end, run.end - 1)));
    const std::int64_t strips = ceil_div(problem_.heads.value_size(), kStripLanes);
    const std::int64_t share = ceil_div(seen.end * next_keys.row_bytes, strips);
    for (std::int64_t strip = 0; strip < strips; ++strip) {
      prefetch(next_keys.data, strip * share, share);
      add_values(heads_, values, seen, strip * kStripLanes);
    }
  }

  /// One tile of heads reads the cache itself. Several share rows that are widened once.
  [[nodiscard]] CacheRows readable(const CacheRows& rows, std::int64_t count,
                                   BlockBuffer& buffer) const {
    const bool as_stored = std::ssize(heads_) <= kTileHeads && rows.has_whole_strips();
    return as_stored ? rows : as_floats(rows, count, buffer);
  }

  /// Caps the scores and adds their bias. A lone new token's place is its index, even in a tree.
  void shape_scores(const HeadState& head, std::span<float> scores, std::int64_t first_key) const {
    if (const std::optional<float> cap = problem_.score.softcap) {
      update_each(scores, [&](Floats x, std::int64_t) { return soft_capped(x, *cap); });
    }
    if (problem_.score.bias == Score::Bias::none) {
      return;
    }
    update_each(scores, [&](Floats x, std::int64_t key) {
      return with_bias(x, problem_.score.bias, operands_.score,
                       {.origins = splat(head.bias_origin),
                        .queries = splat(static_cast<std::int32_t>(index_)),
                        .keys = hn::Iota(kI32, static_cast<std::int32_t>(first_key + key))});
    });
  }

  void hide_scores(const HeadState& head, std::span<float> scores, const BlockKeys& seen) const {
    std::ranges::fill(scores.first(seen.begin), -kInfinity);
    std::ranges::fill(scores.subspan(seen.end), -kInfinity);
    if (problem_.mask.has_pattern()) {
      update_each(scores, [&](Floats x, std::int64_t key) {
        const Ints words = splat(static_cast<std::int32_t>(head.pattern >> key));
        return where_set(x, words, splat(1) << hn::Iota(kI32, 0));
      });
    }
  }

  const Attend::Problem& problem_;
  const Attend::Operands& operands_;
  RangeId id_;
  /// Of the token, within its sequence.
  std::int64_t index_;
  PagedHead paged_;
  HeadPool keys_;
  HeadPool values_;
  DecodeBuffers& buffers_;
  std::span<HeadState> heads_;
};

void merge_ranges(const Attend::Problem& problem, const Attend::Operands& operands,
                  const Partials& partials, const QueryId& query) {
  const std::int64_t ranges = KeyRanges(run_of(problem.mask, operands, query.token)).count();
  Softmax all;
  for (std::int64_t range = 0; range < ranges; ++range) {
    all.maximum = std::max(all.maximum, partials.softmax(query, range).maximum);
  }
  HeadBuffer buffer;
  const std::span sums = std::span(buffer).first(padded(problem.heads.value_size()));
  std::ranges::fill(sums, 0.0F);
  for (std::int64_t range = 0; range < ranges; ++range) {
    const Softmax& softmax = partials.softmax(query, range);
    const std::span<const float> part = partials.sums(query, range);
    const float weight = all.weight_of(softmax.maximum);
    all.sum += softmax.sum * weight;
    update_each(sums, [=](Floats x, std::int64_t channel) {
      return hn::MulAdd(load(&part[channel]), splat(weight), x);
    });
  }
  const HeadPool values =
      HeadPool::values(problem, operands.cache, query.head / problem.heads.group());
  write_result(problem, operands, query,
               {.softmax = all, .sums = sums.data(), .value_factor = values.factor()});
}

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
    return hardware.processors * RangeTask::scratch_bytes(problem) + Partials::bytes(problem);
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const int threads = execution.hardware.processors;
    const std::int64_t thread_bytes = RangeTask::scratch_bytes(problem);
    const Partials partials(problem, execution.scratch + threads * thread_bytes);
    const std::int64_t tokens = problem.batch.tokens;
    const std::int64_t ranges = KeyRanges::max_count(problem);
    const std::int64_t heads = problem.heads.key_value;
    parallel_for(threads, tokens * ranges * heads, [&](std::int64_t task, int thread) {
      const RangeId id = {.token = task / heads / ranges,
                          .range = task / heads % ranges,
                          .key_value_head = task % heads};
      RangeTask(problem, operands, id, execution.scratch + thread * thread_bytes).run(partials);
    });
    parallel_stream(threads, tokens, [&](std::int64_t token) {
      for (std::int64_t head = 0; head < problem.heads.query; ++head) {
        merge_ranges(problem, operands, partials, {.token = token, .head = head});
      }
    });
  }
};

}  // namespace

const Kernel<Attend>& attention_decode() {
  static const Decode kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
