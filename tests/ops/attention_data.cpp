#include "ops/attention_data.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "formats/numbers.h"
#include "ops/cache_formats.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

using Problem = Attend::Problem;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

std::int64_t scale_index(const Problem& problem, std::int64_t slot) {
  const CacheFormat& format = problem.cache;
  return format.token_scales ? slot : slot / format.page_tokens % problem.heads.key_value;
}

std::vector<std::int64_t> held_slots(const AttentionCase& entry, const PagedBatch& batch) {
  std::vector<std::int64_t> slots;
  for (std::int64_t sequence = 0; sequence < std::ssize(entry.sequences); ++sequence) {
    for (const std::int64_t token : held_keys(entry.sequences[sequence], entry.problem.mask)) {
      for (std::int64_t head = 0; head < entry.problem.heads.key_value; ++head) {
        slots.push_back(batch.slot(sequence, head, token));
      }
    }
  }
  return slots;
}

struct PoolRecipe {
  std::uint64_t seed = 0;
  std::int64_t size = 0;
  float deviation = 1;
};

HostPool make_pool(const AttentionCase& entry, const PagedBatch& batch, const PoolRecipe& recipe) {
  const Problem& problem = entry.problem;
  const CacheFormat& format = problem.cache;
  Random random(recipe.seed);
  // Under the smaller of these scales, some codes saturate.
  const auto random_scale = [&] {
    return recipe.deviation * random.uniform(2, 8) / largest_code(format.element(problem.dtype));
  };
  std::vector<float> scales;
  if (format.token_scales) {
    scales.assign(batch.slots(), kNan);
  } else if (format.codes) {
    std::generate_n(std::back_inserter(scales), problem.heads.key_value, random_scale);
  }

  std::vector<float> rows(batch.slots() * recipe.size, kNan);
  for (const std::int64_t slot : held_slots(entry, batch)) {
    if (format.token_scales) {
      scales[slot] = random_scale();
    }
    const float gain = recipe.deviation / (format.codes ? scales[scale_index(problem, slot)] : 1);
    std::generate_n(&rows[slot * recipe.size], recipe.size, [&] { return gain * random.bell(); });
  }
  return {.rows = tensor_of(format.element(problem.dtype), {batch.slots(), recipe.size}, rows),
          .scales = scales};
}

/// What a pool stands for, in fp32.
Tensor decode(const Problem& problem, const HostPool& pool) {
  std::vector<float> numbers = values_of(pool.rows);
  if (problem.cache.codes) {
    const std::int64_t size = columns_of(pool.rows);
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
      numbers[i] *= pool.scales[scale_index(problem, i / size)];
    }
  }
  return tensor_of(DType::f32, pool.rows.shape(), numbers);
}

Tensor magnitudes_of(const Tensor& tensor) {
  std::vector<float> numbers = values_of(tensor);
  std::ranges::transform(numbers, numbers.begin(), [](float x) { return std::abs(x); });
  return tensor_of(tensor.dtype(), tensor.shape(), numbers);
}

/// A key where kernels go wrong: beside the edge of a tile, page or split, or beside the first or
/// the last that the token sees. Those just beyond these two must be masked.
std::int64_t edge_key(Random& random, const Mask& mask, std::int64_t token) {
  const std::int64_t first = mask.first_key(token);
  if (mask.sink_tokens > 0 && random.below(3) == 0) {
    return random.below(2) == 0 ? 0 : mask.sink_tokens - 1 + random.below(2);
  }
  if (random.below(2) == 0) {
    return (random.below(2) == 0 ? first : token) - 1 + random.below(3);
  }
  const std::int64_t tile = std::int64_t{16} << random.below(6);
  return (first + random.below(token + 1 - first)) / tile * tile - random.below(2);
}

/// Makes a query e4m3 codes, the largest of them 448, times a scale of four bits. Every float type
/// holds it, and a kernel that rounds it loses nothing, so the tolerance needs no room for that.
void snap_to_e4m3(std::vector<float>& query) {
  const float largest = std::abs(std::ranges::max(query, {}, [](float x) { return std::abs(x); }));
  const float gain = largest_code(DType::e4m3) / largest;
  const float last_place = std::exp2(std::floor(std::log2(1 / gain)) - 3);
  const float scale = std::round(1 / gain / last_place) * last_place;
  std::ranges::transform(query, query.begin(), [gain](float x) { return x * gain; });
  const std::vector<float> codes = values_of(tensor_of(DType::e4m3, {1, std::ssize(query)}, query));
  std::ranges::transform(codes, query.begin(), [scale](float code) { return code * scale; });
}

/// Turns a snapped query into its codes, and returns their scale.
float divide_into_codes(std::span<float> query) {
  const float largest = std::abs(std::ranges::max(query, {}, [](float x) { return std::abs(x); }));
  const float scale = largest / largest_code(DType::e4m3);
  std::ranges::transform(query, query.begin(), [scale](float x) { return x / scale; });
  return scale;
}

/// The power of two that a number's exponent stands for; at least `least`.
float binade_of(float number, float least) {
  constexpr std::uint32_t kExponentBits = 0x7F80'0000;
  return std::max(std::bit_cast<float>(std::bit_cast<std::uint32_t>(number) & kExponentBits),
                  least);
}

/// Hopper adds 32 products of e4m3 codes to their sum at a time. It first cuts each of these terms
/// off 13 bits below the largest exponent, and afterwards the new sum.
double fp8_dot_error(std::span<const float> a, std::span<const float> b) {
  constexpr std::size_t kTerms = 32;
  constexpr float kLeastNormalCode = 0x1p-6F;
  const auto cut = [](float term, float binade) {
    const float last_place = binade * 0x1p-13F;
    return static_cast<float>(static_cast<int>(term / last_place)) * last_place;
  };

  float sum = 0;
  for (std::size_t first = 0; first < a.size(); first += kTerms) {
    const std::size_t end = std::min(first + kTerms, a.size());
    float binade = binade_of(sum, 0);
    for (std::size_t i = first; i < end; ++i) {
      binade =
          std::max(binade, binade_of(a[i], kLeastNormalCode) * binade_of(b[i], kLeastNormalCode));
    }
    sum = cut(sum, binade);
    for (std::size_t i = first; i < end; ++i) {
      sum += cut(a[i] * b[i], binade);
    }
    sum = cut(sum, binade_of(sum, binade));
  }
  return std::abs(sum - std::inner_product(a.begin(), a.end(), b.begin(), 0.0));
}

/// Among thousands of like keys, a lost one would not show. So each query is turned towards a few
/// keys at edges, until each of them weighs about as much as all the ordinary ones.
class QueryMaker {
 public:
  QueryMaker(const AttentionCase& entry, const PagedBatch& batch, const HostPool& keys)
      : case_(entry),
        heads_(entry.problem.heads),
        batch_(batch),
        keys_(values_of(decode(entry.problem, keys))) {}

  [[nodiscard]] Tensor make() {
    std::vector<float> queries;
    for (std::int64_t sequence = 0; sequence < std::ssize(case_.sequences); ++sequence) {
      const auto [cached, added] = case_.sequences[sequence];
      const std::vector<std::int64_t> held = held_keys({cached, added}, case_.problem.mask);
      for (std::int64_t token = cached; token < cached + added; ++token) {
        for (std::int64_t head = 0; head < heads_.query; ++head) {
          std::vector<float> query =
              make_query({.sequence = sequence, .token = token, .head = head}, held);
          if (case_.problem.may_round_to_e4m3()) {
            snap_to_e4m3(query);
          }
          queries.insert(queries.end(), query.begin(), query.end());
        }
      }
    }
    return tensor_of(case_.problem.dtype, {case_.problem.batch.tokens, heads_.query * heads_.size},
                     queries);
  }

 private:
  struct Query {
    std::int64_t sequence = 0;
    std::int64_t token = 0;
    std::int64_t head = 0;
  };

  [[nodiscard]] std::vector<float> make_query(const Query& query,
                                              const std::vector<std::int64_t>& held) {
    const Mask& mask = case_.problem.mask;
    const float score =
        std::log(static_cast<float>(query.token + 2 - mask.first_key(query.token))) + 1;
    std::vector<float> channels = random_.bells(heads_.size);
    if (held.empty()) {
      return channels;
    }
    for (std::int64_t planted = 0; planted < std::min<std::int64_t>(1 + heads_.size / 32, 4);
         ++planted) {
      const std::int64_t wanted = std::min(edge_key(random_, mask, query.token), held.back());
      const std::int64_t token = *std::ranges::lower_bound(held, wanted);
      const float* key =
          &keys_[batch_.slot(query.sequence, query.head / heads_.group(), token) * heads_.size];
      const float gain = score * std::sqrt(static_cast<float>(heads_.size)) /
                         std::inner_product(key, key + heads_.size, key, 0.0F);
      for (std::int64_t i = 0; i < heads_.size; ++i) {
        channels[i] += gain * key[i];
      }
    }
    return channels;
  }

  const AttentionCase& case_;
  Heads heads_;
  const PagedBatch& batch_;
  std::vector<float> keys_;
  Random random_{3};
};

/// Each weighs about as much as the keys to come, give or take. Every fourth is of no keys at all.
AttentionResults make_earlier_results(const AttentionCase& entry) {
  const Problem& problem = entry.problem;
  const std::int64_t tokens = problem.batch.tokens;
  const std::int64_t size = problem.heads.value_size();
  Random random(6);
  std::vector<float> log_sums(tokens * problem.heads.query,
                              -std::numeric_limits<float>::infinity());
  std::vector<float> output(log_sums.size() * size);
  for (std::int64_t query = 0; query < std::ssize(log_sums); ++query) {
    if (query % 4 != 1) {
      log_sums[query] = random.uniform(-2, 12);
      std::ranges::copy(random.bells(size, entry.value_gain), &output[query * size]);
    }
  }
  return {.output = tensor_of(problem.dtype, {tokens, problem.heads.query * size}, output),
          .log_sums = tensor_of(DType::f32, {tokens, problem.heads.query}, log_sums)};
}

AttentionInputs make_inputs(const AttentionCase& entry, const PagedBatch& batch) {
  const Heads& heads = entry.problem.heads;
  const HostPool keys = make_pool(entry, batch, {.seed = 1, .size = heads.size});
  const PoolRecipe values = {.seed = 2, .size = heads.value_size(), .deviation = entry.value_gain};
  return {.queries = QueryMaker(entry, batch, keys).make(),
          .keys = keys,
          .values = entry.problem.cache.latent ? keys : make_pool(entry, batch, values),
          .earlier = make_earlier_results(entry)};
}

float* place_scales(Rig& rig, const HostPool& pool) {
  const Tensor scales = tensor_of(DType::f32, {1, std::ssize(pool.scales)}, pool.scales);
  return pool.scales.empty() ? nullptr : reinterpret_cast<float*>(rig.input(scales).data);
}

}  // namespace

AttentionData::AttentionData(const AttentionCase& entry)
    : case_(entry),
      batch_(entry.sequences, entry.problem.heads, entry.problem.cache.page_tokens,
             entry.problem.mask, entry.paging),
      tables_(entry),
      inputs_(make_inputs(entry, batch_)) {}

AttentionResults AttentionData::run_plain() const {
  return run_plain(plain_inputs());
}

AttentionResults AttentionData::run_plain_after(
    const std::function<void(AttentionInputs&)>& change) const {
  AttentionInputs inputs = plain_inputs();
  change(inputs);
  return run_plain(inputs);
}

AttentionResults AttentionData::run_plain_on_magnitudes() const {
  return run_plain_after([](AttentionInputs& inputs) {
    inputs.values.rows = magnitudes_of(inputs.values.rows);
    inputs.earlier.output = magnitudes_of(inputs.earlier.output);
  });
}

double AttentionData::score_error_in_e4m3() const {
  const Problem& problem = case_.problem;
  const Heads& heads = problem.heads;
  std::vector<float> queries = values_of(inputs_.queries);
  const std::vector<float> keys = values_of(inputs_.keys.rows);

  double largest = 0;
  float* next_query = queries.data();
  for (std::int64_t sequence = 0; sequence < std::ssize(case_.sequences); ++sequence) {
    const auto [cached, added] = case_.sequences[sequence];
    const std::vector<std::int64_t> held = held_keys({cached, added}, problem.mask);
    for (std::int64_t row = 0; row < added * heads.query; ++row) {
      const std::span query(std::exchange(next_query, next_query + heads.size), heads.size);
      const double scale =
          divide_into_codes(query) * problem.score.scale_at(cached + row / heads.query);
      for (const std::int64_t token : held) {
        const std::int64_t slot = batch_.slot(sequence, row % heads.query / heads.group(), token);
        const double error = fp8_dot_error(query, std::span(keys).subspan(slot * heads.size));
        largest =
            std::max(largest, error * scale * inputs_.keys.scales[scale_index(problem, slot)]);
      }
    }
  }
  return largest;
}

AttentionInputs AttentionData::plain_inputs() const {
  const Problem& problem = case_.problem;
  const Tensor values = decode(problem, inputs_.values).slice(1, 0, problem.heads.value_size());
  return {.queries = convert(inputs_.queries, DType::f32),
          .keys = {decode(problem, inputs_.keys)},
          .values = {convert(values, DType::f32)},
          .earlier = {convert(inputs_.earlier.output, DType::f32), inputs_.earlier.log_sums}};
}

AttentionResults AttentionData::run_plain(const AttentionInputs& inputs) const {
  Problem problem = case_.problem;
  problem.dtype = DType::f32;
  problem.cache = {.page_tokens = problem.cache.page_tokens};
  Rig rig(Device::reference());
  return run(rig, problem, inputs);
}

AttentionResults AttentionData::run(Rig& rig, const Problem& problem,
                                    const AttentionInputs& inputs) const {
  const auto place_result = [&](const Tensor& earlier, Spacing spacing) {
    return problem.log_sums == Attend::LogSums::merged
               ? rig.output(earlier, spacing)
               : rig.output(earlier.dtype(), earlier.shape(), spacing);
  };
  const Placed output = place_result(inputs.earlier.output, case_.spacing);
  const Placed log_sums = place_result(inputs.earlier.log_sums, Spacing::dense);
  const CachePages pools = {.keys = rig.input(inputs.keys.rows).data,
                            .values = rig.input(inputs.values.rows).data,
                            .key_scales = place_scales(rig, inputs.keys),
                            .value_scales = place_scales(rig, inputs.values)};
  // Positions serve the rotation only, so the mask must not follow them.
  Attend::Operands operands = {.queries = rig.input(inputs.queries, case_.spacing),
                               .batch = batch_.place(rig, 1000),
                               .cache = batch_.address(pools, problem.cache, problem.dtype),
                               .output = output.matrix,
                               .score = tables_.place_score(rig),
                               .mask = tables_.place_mask(rig)};
  if (problem.log_sums != Attend::LogSums::unused) {
    operands.log_sums = reinterpret_cast<float*>(log_sums.matrix.data);
  }
  rig.run<Attend>(problem, operands);
  return {.output = Rig::read(output), .log_sums = Rig::read(log_sums)};
}

}  // namespace narrowgauge::test
