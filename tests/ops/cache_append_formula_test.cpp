#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <complex>

#include "ops/cache_append_data.h"
#include "support/data.h"

// The reference's pass before attention, against formulas in fp64 and codes that are written out.
namespace narrowgauge::test {
namespace {

using Problem = CacheAppend::Problem;
using Row = std::vector<double>;
using Span = HeadNorm::Span;
using testing::ElementsAre;

constexpr std::int64_t kSize = 8;
constexpr Heads kHeads = {.query = 4, .key_value = 2, .size = kSize};
constexpr std::int32_t kIndex = 19;

/// One token, in its sequence's second page.
struct Probe {
  explicit Probe(Problem problem) : entry(make_case(problem)), data(entry) {}

  static CacheAppendCase make_case(Problem problem) {
    problem.tokens = 1;
    problem.cache.page_tokens = 16;
    return {.name = {}, .problem = problem, .sequences = {{kIndex, 1}}, .norm_bias = true};
  }

  [[nodiscard]] CacheAppendData::Results run() const {
    Rig rig(Device::reference());
    return data.run(rig, entry.problem);
  }

  /// The token's rows of a pool, side by side.
  [[nodiscard]] std::vector<float> stored(const Tensor& pool) const {
    std::vector<float> heads;
    for (std::int64_t head = 0; head < entry.problem.heads.key_value; ++head) {
      const std::int64_t slot = data.batch.slot(0, head, kIndex);
      std::ranges::copy(values_of(pool.slice(0, slot, slot + 1)), std::back_inserter(heads));
    }
    return heads;
  }

  [[nodiscard]] Row input(std::int64_t first_head, std::int64_t heads) const {
    const std::vector<float> all = values_of(data.qkv);
    return {all.begin() + first_head * kSize, all.begin() + (first_head + heads) * kSize};
  }

  /// `formula(row, the norm's parameters)` changes the queries, and then the keys, as it should.
  template <class Formula>
  void expect(const Formula& formula) const {
    Row queries = input(0, 4);
    Row keys = input(4, 2);
    formula(queries, data.query_norm);
    formula(keys, data.key_norm);
    const CacheAppendData::Results results = run();
    EXPECT_THAT(values_of(results.queries), testing::Pointwise(testing::FloatNear(1e-6F), queries));
    EXPECT_THAT(stored(results.keys), testing::Pointwise(testing::FloatNear(1e-6F), keys));
  }

  CacheAppendCase entry;
  CacheAppendData data;
};

/// Two channels of a head, as the parts of a complex number, and what multiplies that.
struct Pair {
  std::size_t real = 0;
  std::size_t imaginary = 0;
  double angle = 0;
  double amplitude = 1;
};

void turn(Row& row, const std::vector<Pair>& pairs) {
  for (std::size_t head = 0; head < row.size(); head += kSize) {
    for (const Pair& pair : pairs) {
      double& x = row[head + pair.real];
      double& y = row[head + pair.imaginary];
      const std::complex turned = std::complex(x, y) * std::polar(pair.amplitude, pair.angle);
      x = turned.real();
      y = turned.imag();
    }
  }
}

void expect_turns(const Probe& probe, const std::vector<Pair>& pairs) {
  probe.expect([&](Row& row, const auto& /*norm*/) { turn(row, pairs); });
}

void normalise(Row& row, const HeadNorm& norm, const CacheAppendData::NormParameters& parameters) {
  const Row given = row;
  for (std::size_t i = 0; i < row.size(); ++i) {
    double count = 0;
    double sum = 0;
    double squares = 0;
    for (std::size_t j = 0; j < row.size(); ++j) {
      if (norm.span == Span::all_heads || i / kSize == j / kSize) {
        count += 1;
        sum += given[j];
        squares += given[j] * given[j];
      }
    }
    const double mean = norm.kind == NormKind::layer ? sum / count : 0;
    const double normed =
        (given[i] - mean) / std::sqrt(squares / count - mean * mean + norm.epsilon);
    const std::size_t parameter = norm.span == Span::head ? i % kSize : i;
    row[i] = normed * parameters.weight[parameter] + parameters.bias[parameter];
  }
}

TEST(ReferenceRotation, PairsNeighboursAfterTheFirstChannel) {
  Probe probe(
      {.heads = kHeads,
       .rotation = {.width = 4, .amplitude = 1.5F, .first_channel = 3, .pair_distance = 1}});
  probe.data.frequencies = {1, 0.25F};
  expect_turns(probe, {{3, 4, 19, 1.5}, {5, 6, 4.75, 1.5}});
}

TEST(ReferenceRotation, TurnsEachPairByItsOwnAxis) {
  Probe probe({.heads = kHeads, .rotation = {.width = 8, .pair_distance = 2, .axes = 3}});
  probe.data.frequencies = {1, 0.5F, 0.25F, 2};
  probe.data.pair_axes = {2, 0, 1, 2};
  probe.data.positions = {3, 100, 7};
  expect_turns(probe, {{0, 2, 7}, {1, 3, 1.5}, {4, 6, 25}, {5, 7, 14}});
}

TEST(ReferenceRotation, KeepsItsPrecisionAtLargeAngles) {
  Probe probe({.heads = kHeads, .rotation = {.width = 4}});
  probe.data.frequencies = {1, 0.5F};
  probe.data.positions = {16'000'001};
  expect_turns(probe, {{0, 2, 16'000'001}, {1, 3, 8'000'000.5}});
}

TEST(ReferenceRotation, GrowsItsBaseWithTheLength) {
  Probe probe({.heads = kHeads, .rotation = {.width = 6, .extension = {{10, 4}}}});
  probe.data.frequencies = {0, 0, 0, 1, 0.25F, 0.0625F};
  probe.data.positions = {2};
  // Dynamic scaling by a factor of 4, of a base of 64, at twice the original length.
  const double base = 64 * std::pow(4 * 2 - 3, 6.0 / 4);
  expect_turns(
      probe,
      {{0, 3, 2}, {1, 4, 2 * std::pow(base, -1.0 / 3)}, {2, 5, 2 * std::pow(base, -2.0 / 3)}});
}

TEST(ReferenceHeadNorm, ComesBetweenTheClipAndTheRotation) {
  for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
    for (const Span span : {Span::head, Span::distinct_heads, Span::all_heads}) {
      const HeadNorm norm = {.kind = kind, .epsilon = 0.1F, .span = span};
      const Probe probe({.heads = kHeads, .rotation = {.width = 2}, .norm = norm, .clip = 0.75F});
      const auto clip = [](double x) { return std::clamp(x, -0.75, 0.75); };
      probe.expect([&](Row& row, const CacheAppendData::NormParameters& parameters) {
        std::ranges::transform(row, row.begin(), clip);
        normalise(row, norm, parameters);
        turn(row, {{0, 1, kIndex}});
      });

      Row values = probe.input(6, 2);
      std::ranges::transform(values, values.begin(), clip);
      EXPECT_THAT(probe.stored(probe.run().values), testing::ElementsAreArray(values));
    }
  }
}

/// One head with a key of four channels and a value of two.
constexpr Heads kOneHead = {.size = 4, .narrow_values = 2};

void set_key_and_value(Probe& probe, std::vector<float> numbers) {
  numbers.insert(numbers.begin(), kOneHead.size, 0);
  probe.data.qkv = tensor_of(DType::f32, probe.data.qkv.shape(), numbers);
}

TEST(ReferenceCodes, RoundToEvenAndSaturateUnderCalibratedScales) {
  for (const DType codes : {DType::i8, DType::e4m3}) {
    Probe probe({.heads = kOneHead, .cache = {.codes = codes}});
    set_key_and_value(probe, {1.25F, 9.5F, 300, -300, 7, -68});
    probe.data.key_scales = {0.5F};
    probe.data.value_scales = {4};
    const CacheAppendData::Results results = probe.run();
    const bool is_integer = codes == DType::i8;
    EXPECT_THAT(probe.stored(results.keys),
                is_integer ? ElementsAre(2.0F, 19, 127, -128) : ElementsAre(2.5F, 20, 448, -448));
    EXPECT_THAT(probe.stored(results.values),
                is_integer ? ElementsAre(2.0F, -17) : ElementsAre(1.75F, -16));
  }
}

TEST(ReferenceCodes, SpanTheirRangeUnderATokensScale) {
  Probe integers({.heads = kOneHead, .cache = {.codes = DType::i8, .token_scales = true}});
  set_key_and_value(integers, {-254, 5, 7, 100, 0, 0});
  const CacheAppendData::Results results = integers.run();
  EXPECT_THAT(integers.stored(results.keys), ElementsAre(-127, 2, 4, 50));
  EXPECT_THAT(integers.stored(results.key_scales), ElementsAre(2));
  EXPECT_THAT(integers.stored(results.values), ElementsAre(0, 0));
  EXPECT_THAT(integers.stored(results.value_scales), ElementsAre(1e-6F / 127));

  Probe floats({.heads = kOneHead, .cache = {.codes = DType::e4m3, .token_scales = true}});
  set_key_and_value(floats, {0, 0, 0, 0, 7, -1.1F});
  EXPECT_THAT(floats.stored(floats.run().values), ElementsAre(448, -72));
  EXPECT_THAT(floats.stored(floats.run().value_scales), ElementsAre(1.0F / 64));
}

TEST(ReferenceCodes, OfALatentCacheAreOnlyKeys) {
  Probe probe(
      {.heads = kOneHead, .cache = {.codes = DType::i8, .token_scales = true, .latent = true}});
  set_key_and_value(probe, {1, 2, 3, 127, 5, 6});
  const CacheAppendData::Results results = probe.run();
  EXPECT_THAT(probe.stored(results.keys), ElementsAre(1, 2, 3, 127));
  EXPECT_THAT(probe.stored(results.key_scales), ElementsAre(1));
}

}  // namespace
}  // namespace narrowgauge::test
