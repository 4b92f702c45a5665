#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/attention_ends.h"
#include "backends/cpu/simd/attention_variant.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/spans.h"
#include "backends/cpu/simd/tile.h"
#include "backends/cpu/simd/transpose.h"

// Attention with a running softmax, one block of keys at a time. Queries lie across the lanes, so
// maxima and sums are vertical, and keys and values are broadcast from rows as the cache has them.
// The heads of a group share their keys, so they count as so many more queries.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr std::int64_t kTaskQueries = 128;

template <class T>
using Lanes = std::array<T, kStripLanes>;

/// The state of one strip of queries.
struct QueryStrip {
  /// A channel at a time, and already scaled.
  std::array<Lanes<float>, Heads::kMaxLatentSize> queries;
  /// Not yet divided by `sums`.
  std::array<Lanes<float>, Heads::kMaxLatentValues> outputs;
  Lanes<float> maxima;
  Lanes<float> sums;
  /// The first and the last key that each query sees, in ascending order.
  Lanes<std::int32_t> first_keys;
  Lanes<std::int32_t> last_keys;
  Lanes<std::int32_t> places;
  Lanes<std::int32_t> bias_origins;
  Lanes<std::int32_t> tokens;
  Lanes<std::int32_t> heads;
  /// The current block's `BlockPattern`, in two halves.
  std::array<Lanes<std::int32_t>, 2> patterns;
};

/// One thread's scratch.
struct PrefillWorkspace {
  std::array<QueryStrip, kTaskQueries / kStripLanes> strips;
  std::array<Lanes<float>, kMaxBlockKeys> scores;
  /// A strip's queries or results, on their way to the lanes or from them.
  std::array<HeadBuffer, kStripLanes> rows;
  BlockBuffer keys;
  BlockBuffer values;
};

struct KeyBlock {
  std::int64_t first = 0;
  std::int64_t count = 0;
  /// Both in fp32.
  CacheRows keys = {};
  CacheRows values = {};
  /// Both null unless tokens have their own.
  const float* key_scales = nullptr;
  const float* value_scales = nullptr;
};

/// Query q is head q % group of the sequence's new token q / group.
struct QueryBlock {
  std::int64_t sequence = 0;
  std::int64_t key_value_head = 0;
  std::int64_t first = 0;
};

class PrefillTask {
 public:
  PrefillTask(const Attend::Problem& problem, const Attend::Operands& operands,
              const QueryBlock& block, PrefillWorkspace& workspace)
      : problem_(problem),
        operands_(operands),
        block_(block),
        workspace_(workspace),
        keys_(HeadPool::keys(problem, operands.cache, block.key_value_head)),
        values_(HeadPool::values(problem, operands.cache, block.key_value_head)),
        first_token_(operands.batch.first_token[block.sequence]) {
    const std::int64_t tokens = operands.batch.first_token[block.sequence + 1] - first_token_;
    count_ = std::min(kTaskQueries, tokens * problem.heads.group() - block.first);
  }

  void run() const {
    if (count_ <= 0) {
      return;
    }
    const auto strips = std::span(workspace_.strips).first(ceil_div(count_, kStripLanes));
    for (std::int64_t strip = 0; strip < std::ssize(strips); ++strip) {
      begin(strips[strip], strip * kStripLanes);
    }
    const KeyRun seen = {.begin = strips.front().first_keys.front(),
                         .end = strips.back().last_keys.back() + 1};
    for (const KeyRun& run : {sinks_before(problem_.mask, seen), seen}) {
      for (std::int64_t first = run.begin; first < run.end; first = block_end(problem_, first)) {
        attend(strips, {.begin = first, .end = std::min(block_end(problem_, first), run.end)});
      }
    }
    for (std::int64_t strip = 0; strip < std::ssize(strips); ++strip) {
      end(strips[strip], strip * kStripLanes);
    }
  }

 private:
  [[nodiscard]] QueryId id_of(std::int64_t query) const {
    const std::int64_t group = problem_.heads.group();
    return {.token = first_token_ + (block_.first + query) / group,
            .head = block_.key_value_head * group + (block_.first + query) % group};
  }

  [[nodiscard]] std::int32_t place_at(std::int64_t index) const {
    return static_cast<std::int32_t>(place_of(problem_.mask, operands_, block_.sequence, index));
  }

  /// Spare lanes repeat the last query.
  void begin(QueryStrip& strip, std::int64_t first_query) const {
    for (std::int64_t lane = 0; lane < kStripLanes; ++lane) {
      const QueryId query = id_of(std::min(first_query + lane, count_ - 1));
      const std::int32_t place = place_at(index_in_sequence(operands_.batch, query.token));
      const auto scale = static_cast<float>(problem_.score.scale_at(place) * keys_.factor());
      read_query(problem_, operands_.queries, query, scale, workspace_.rows[lane]);
      const KeyRun run = run_of(problem_.mask, operands_, query.token);
      strip.first_keys[lane] = static_cast<std::int32_t>(run.begin);
      strip.last_keys[lane] = static_cast<std::int32_t>(run.end - 1);
      strip.places[lane] = place;
      strip.bias_origins[lane] = bias_origin(problem_.score, operands_.score, query.head, place);
      strip.tokens[lane] = static_cast<std::int32_t>(query.token);
      strip.heads[lane] = static_cast<std::int32_t>(query.head);
    }
    transpose(workspace_.rows, strip.queries, kStripLanes, padded(problem_.heads.size));
    strip.maxima.fill(Softmax{}.maximum);
    strip.sums.fill(Softmax{}.sum);
    std::fill_n(strip.outputs.begin(), padded(problem_.heads.value_size()), Lanes<float>{});
  }

  /// Reads a block of keys, unless no strip sees any of it.
  void attend(std::span<QueryStrip> strips, const KeyRun& keys) const {
    KeyBlock block;
    for (QueryStrip& strip : strips) {
      const std::int64_t end = std::min<std::int64_t>(keys.end, strip.last_keys.back() + 1);
      const bool is_behind =
          end <= strip.first_keys.front() && keys.begin >= problem_.mask.sink_tokens;
      if (end <= keys.begin || is_behind || !find_patterns(strip, {keys.begin, end})) {
        continue;
      }
      if (block.keys.data == nullptr) {
        block = read_block(keys);
      }
      block.count = end - keys.begin;
      score(strip, block);
      scale_by_key(block.count, block.key_scales);
      shape_scores(strip, block);
      hide_scores(strip, block);
      const Lanes<float> factors = soften(strip, block);
      scale_by_key(block.count, block.value_scales);
      add_values(strip, block, factors);
    }
  }

  [[nodiscard]] KeyBlock read_block(const KeyRun& run) const {
    const PagedHead paged(problem_, operands_.batch, block_.sequence, block_.key_value_head);
    const std::int64_t slot = paged.slot(run.begin);
    const std::int64_t count = run.end - run.begin;
    const CacheRows keys = as_floats(keys_.rows_from(slot), count, workspace_.keys);
    return {.first = run.begin,
            .count = count,
            .keys = keys,
            .values = problem_.cache.latent
                          ? keys
                          : as_floats(values_.rows_from(slot), count, workspace_.values),
            .key_scales = keys_.scales_from(slot),
            .value_scales = values_.scales_from(slot)};
  }

  /// Multiplies the scores or the weights of `count` keys by their scales, if there are any.
  void scale_by_key(std::int64_t count, const float* scales) const {
    if (scales == nullptr) {
      return;
    }
    for (std::int64_t key = 0; key < count; ++key) {
      float* row = workspace_.scores[key].data();
      store_strip(times(load_strip(row), splat_strip(scales[key])), row);
    }
  }

  /// Returns whether they let anything through.
  bool find_patterns(QueryStrip& strip, const KeyRun& keys) const {
    if (!problem_.mask.has_pattern()) {
      return true;
    }
    const BlockPattern pattern(problem_.mask, operands_, keys);
    std::uint64_t any = 0;
    for (std::int64_t lane = 0; lane < kStripLanes; ++lane) {
      const std::uint64_t bits = pattern.of(strip.tokens[lane], strip.heads[lane]);
      strip.patterns[0][lane] = static_cast<std::int32_t>(bits);
      strip.patterns[1][lane] = static_cast<std::int32_t>(bits >> 32);
      any |= bits;
    }
    return any != 0;
  }

  HWY_NOINLINE void score(const QueryStrip& strip, const KeyBlock& block) const {
    const StripProduct<float> product = {.rows = block.count,
                                         .steps = problem_.heads.size,
                                         .left = block.keys.floats(),
                                         .left_row_stride = block.keys.float_stride(),
                                         .right = strip.queries[0].data()};
    auto& scores = workspace_.scores;
    multiply(product, [&](std::int64_t key, const Strip<float>& sums) {
      store_strip(sums, scores[key].data());
    });
  }

  /// Caps the scores and adds their bias.
  void shape_scores(const QueryStrip& strip, const KeyBlock& block) const {
    const auto scores = std::span(workspace_.scores).first(block.count);
    if (const std::optional<float> cap = problem_.score.softcap) {
      for (Lanes<float>& key : scores) {
        update_each(key, [&](Floats x, std::int64_t) { return soft_capped(x, *cap); });
      }
    }
    if (problem_.score.bias == Score::Bias::none) {
      return;
    }
    for (std::int64_t key = 0; key < block.count; ++key) {
      const std::int32_t place = place_at(block.first + key);
      update_each(scores[key], [&](Floats x, std::int64_t lane) {
        return with_bias(x, problem_.score.bias, operands_.score,
                         {.origins = load(&strip.bias_origins[lane]),
                          .queries = load(&strip.places[lane]),
                          .keys = splat(place)});
      });
    }
  }

  /// Those of keys that a query does not see.
  void hide_scores(const QueryStrip& strip, const KeyBlock& block) const {
    const bool has_pattern = problem_.mask.has_pattern();
    for (std::int64_t key = 0; key < block.count; ++key) {
      const auto index = static_cast<std::int32_t>(block.first + key);
      // A sink token counts as within every query's window.
      const std::int32_t recency =
          index < problem_.mask.sink_tokens ? strip.first_keys.back() : index;
      if (recency < strip.first_keys.back() || index > strip.last_keys.front()) {
        update_each(workspace_.scores[key], [&](Floats x, std::int64_t lane) {
          const auto hidden = hn::Or(splat(recency) < load(&strip.first_keys[lane]),
                                     splat(index) > load(&strip.last_keys[lane]));
          return hn::IfThenElse(hn::RebindMask(kF32, hidden), splat(-kInfinity), x);
        });
      }
      if (has_pattern) {
        const auto bit = static_cast<std::int32_t>(1U << key % 32);
        update_each(workspace_.scores[key], [&](Floats x, std::int64_t lane) {
          return where_set(x, load(&strip.patterns[key / 32][lane]), splat(bit));
        });
      }
    }
  }

  /// Turns scores into weights. Returns the factors by which all earlier weights have shrunk.
  Lanes<float> soften(QueryStrip& strip, const KeyBlock& block) const {
    const auto scores = std::span(workspace_.scores).first(block.count);
    Lanes<float> factors;
    for (std::int64_t lane = 0; lane < kStripLanes; lane += kLanes) {
      const Floats old_maxima = load(&strip.maxima[lane]);
      Floats maxima = old_maxima;
      for (Lanes<float>& key : scores) {
        maxima = hn::Max(maxima, load(&key[lane]));
      }
      Floats sums = splat(0.0F);
      for (Lanes<float>& key : scores) {
        const Floats weights = exp_of_negative(load(&key[lane]) - maxima);
        store(weights, &key[lane]);
        sums += weights;
      }
      const Floats factor = exp_of_negative(old_maxima - maxima);
      store(factor, &factors[lane]);
      store(maxima, &strip.maxima[lane]);
      store(hn::MulAdd(load(&strip.sums[lane]), factor, sums), &strip.sums[lane]);
    }
    return factors;
  }

  HWY_NOINLINE void add_values(QueryStrip& strip, const KeyBlock& block,
                               const Lanes<float>& factors) const {
    const StripProduct<float> product = {.rows = problem_.heads.value_size(),
                                         .steps = block.count,
                                         .left = block.values.floats(),
                                         .left_row_stride = 1,
                                         .left_step_stride = block.values.float_stride(),
                                         .right = workspace_.scores[0].data()};
    multiply(product, [&](std::int64_t channel, const Strip<float>& sums) {
      scale_and_add(strip.outputs[channel].data(), load_strip(factors.data()), sums);
    });
  }

  void end(const QueryStrip& strip, std::int64_t first_query) const {
    transpose(strip.outputs, workspace_.rows, padded(problem_.heads.value_size()), kStripLanes);
    for (std::int64_t lane = 0; lane < std::min(kStripLanes, count_ - first_query); ++lane) {
      write_result(problem_, operands_, id_of(first_query + lane),
                   {.softmax = {.maximum = strip.maxima[lane], .sum = strip.sums[lane]},
                    .sums = workspace_.rows[lane].data(),
                    .value_factor = values_.factor()});
    }
  }

  const Attend::Problem& problem_;
  const Attend::Operands& operands_;
  QueryBlock block_;
  PrefillWorkspace& workspace_;
  HeadPool keys_;
  HeadPool values_;
  std::int64_t first_token_;
  std::int64_t count_ = 0;
};

class Prefill final : public Kernel<Attend> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.prefill"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& /*problem*/,
                                           const Hardware& hardware) const override {
    return hardware.processors * std::int64_t{sizeof(PrefillWorkspace)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    auto* workspaces = reinterpret_cast<PrefillWorkspace*>(execution.scratch);
    const Heads& heads = problem.heads;
    const std::int64_t blocks =
        ceil_div(problem.batch.max_new_tokens * heads.group(), kTaskQueries);
    const std::int64_t tasks = problem.batch.sequences * heads.key_value * blocks;
    parallel_for(execution.hardware.processors, tasks, [&](std::int64_t task, int thread) {
      // A head's tasks run together, while its keys are in cache, and its longest come first.
      const QueryBlock block = {.sequence = task / blocks / heads.key_value,
                                .key_value_head = task / blocks % heads.key_value,
                                .first = (blocks - 1 - task % blocks) * kTaskQueries};
      PrefillTask(problem, operands, block, workspaces[thread]).run();
    });
  }
};

}  // namespace

const Kernel<Attend>& attention_prefill() {
  static const Prefill kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
