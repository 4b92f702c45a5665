#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "formats/numbers.h"
#include "ops/attention_tables.h"
#include "ops/paged_batch.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

/// A new token's query for one head.
struct Query {
  std::int64_t sequence = 0;
  std::int64_t token = 0;
  std::int64_t head = 0;
};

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

class AttentionTrial : public Trial {
 public:
  explicit AttentionTrial(const AttentionCase& entry)
      : case_(entry),
        heads_(entry.problem.heads),
        batch_(entry.sequences, heads_, entry.problem.cache.page_tokens, entry.problem.mask),
        tables_(entry),
        keys_(make_pool(1)),
        values_(make_pool(2)),
        queries_(make_queries()) {
    Rig rig(Device::reference());
    expected_.push_back(attend(rig, DType::f32, values_));
    std::vector<float> magnitudes = values_;
    std::ranges::transform(values_, magnitudes.begin(),
                           [](float value) { return std::abs(value); });
    magnitudes_ = values_of(attend(rig, DType::f32, magnitudes));
  }

  [[nodiscard]] Outputs run(Rig& rig) const override {
    return {attend(rig, case_.problem.dtype, values_)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    const DType dtype = case_.problem.dtype;
    // The fp32 error of a score is a relative error of its probability.
    const double scores =
        0x1p-16 * case_.problem.score.scale * std::sqrt(static_cast<double>(heads_.size));
    const auto tolerance = [&](const Element& element) {
      const double magnitude =
          magnitudes_[element.row * heads_.query * heads_.size + element.column];
      // Probabilities may be rounded to the type, in the sum and in its divisor; so is the result.
      return (unit_roundoff(dtype) + scores) * magnitude +
             2 * rounding_error(dtype, element.value) + 0x1p-22 * Random::kBellLimit;
    };
    EXPECT_TRUE(all_near(outputs[0], expected_[0], tolerance));
  }

 private:
  /// Values of the case's type in the slots that a new token sees, and NaN in all others.
  [[nodiscard]] std::vector<float> make_pool(std::uint64_t seed) const {
    Random random(seed);
    std::vector<float> pool(batch_.pool_shape()[0] * heads_.size,
                            std::numeric_limits<float>::quiet_NaN());
    for (std::int64_t sequence = 0; sequence < std::ssize(case_.sequences); ++sequence) {
      for (const std::int64_t token : held_keys(case_.sequences[sequence], case_.problem.mask)) {
        for (std::int64_t head = 0; head < heads_.key_value; ++head) {
          std::generate_n(&pool[batch_.slot(sequence, head, token) * heads_.size], heads_.size,
                          [&] { return random.bell(); });
        }
      }
    }
    return values_of(tensor_of(case_.problem.dtype, batch_.pool_shape(), pool));
  }

  /// Among thousands of like keys, a lost one would not show. So each query is turned towards a few
  /// keys, until each of them weighs about as much as all the ordinary ones.
  [[nodiscard]] std::vector<float> make_query(Random& random, const Query& query,
                                              const std::vector<std::int64_t>& held) const {
    const Mask& mask = case_.problem.mask;
    const float score =
        std::log(static_cast<float>(query.token + 2 - mask.first_key(query.token))) + 1;
    std::vector<float> channels = random.bells(heads_.size);
    if (held.empty()) {
      return channels;
    }
    for (std::int64_t planted = 0; planted < std::min<std::int64_t>(1 + heads_.size / 32, 4);
         ++planted) {
      const std::int64_t wanted = std::min(edge_key(random, mask, query.token), held.back());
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

  [[nodiscard]] Tensor make_queries() const {
    Random random(3);
    std::vector<float> queries;
    for (std::int64_t sequence = 0; sequence < std::ssize(case_.sequences); ++sequence) {
      const auto [cached, added] = case_.sequences[sequence];
      const std::vector<std::int64_t> held = held_keys({cached, added}, case_.problem.mask);
      for (std::int64_t token = cached; token < cached + added; ++token) {
        for (std::int64_t head = 0; head < heads_.query; ++head) {
          const std::vector<float> query =
              make_query(random, {.sequence = sequence, .token = token, .head = head}, held);
          queries.insert(queries.end(), query.begin(), query.end());
        }
      }
    }
    return tensor_of(case_.problem.dtype, {case_.problem.batch.tokens, heads_.query * heads_.size},
                     queries);
  }

  [[nodiscard]] Tensor attend(Rig& rig, DType dtype, const std::vector<float>& values) const {
    Attend::Problem problem = case_.problem;
    problem.dtype = dtype;
    const auto place_pool = [&](const std::vector<float>& pool) {
      return rig.input(tensor_of(dtype, batch_.pool_shape(), pool)).data;
    };
    const Placed output = rig.output(dtype, queries_.shape(), case_.spacing);
    // Positions serve the rotation only, so the mask must not follow them.
    rig.run<Attend>(problem, {.queries = rig.input(convert(queries_, dtype), case_.spacing),
                              .batch = batch_.place(rig, 1000),
                              .cache = {.keys = place_pool(keys_), .values = place_pool(values)},
                              .output = output.matrix,
                              .score = tables_.place_score(rig),
                              .mask = tables_.place_mask(rig)});
    return Rig::read(output);
  }

  const AttentionCase& case_;
  Heads heads_;
  PagedBatch batch_;
  AttentionTables tables_;
  std::vector<float> keys_;
  std::vector<float> values_;
  Tensor queries_;
  Outputs expected_;
  /// What the output would be if every value were its magnitude.
  std::vector<float> magnitudes_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<AttentionTrial>("AttentionCases", attention_cases());

}  // namespace
}  // namespace narrowgauge::test
