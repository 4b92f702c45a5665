#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "ops/cache_formats.h"
#include "ops/paged_batch.h"
#include "support/data.h"

// The reference's attention over each kind of cache, and its log sums, against the formula in fp64.
namespace narrowgauge::test {
namespace {

using LogSums = Attend::LogSums;
using testing::Each;
using testing::Pointwise;

constexpr std::int64_t kSize = 6;
constexpr std::int64_t kValueSize = 4;
constexpr Heads kHeads = {.query = 4, .key_value = 2, .size = kSize, .narrow_values = kValueSize};
constexpr std::int64_t kPageTokens = 16;
constexpr std::int64_t kSlots = 3 * kHeads.key_value * kPageTokens;
constexpr float kScale = 0.5F;
constexpr float kNoKeys = -std::numeric_limits<float>::infinity();

/// So many keys from the start of these pages.
struct Keys {
  std::vector<std::int32_t> pages;
  std::int32_t count = 0;
};

struct Result {
  std::vector<float> output = std::vector<float>(kHeads.query * kValueSize);
  std::vector<float> log_sums = std::vector<float>(kHeads.query, kNoKeys);
};

/// One token's cross attention over three pages.
class Probe {
 public:
  explicit Probe(const CacheFormat& format) : format_(format) { format_.page_tokens = kPageTokens; }

  /// With `earlier`, it merges.
  [[nodiscard]] Result run(const Keys& keys, const std::vector<float>& sinks = {},
                           const std::optional<Result>& earlier = {}) const {
    Rig rig(Device::reference());
    const auto place = [&](const std::vector<float>& row) {
      return rig.output(tensor_of(DType::f32, {1, std::ssize(row)}, row));
    };
    const Placed output = place(earlier.value_or(Result{}).output);
    const Placed log_sums = place(earlier.value_or(Result{}).log_sums);
    const Placed key_scales = place(keys_.scales);
    const Placed value_scales = place(values_.scales);
    BatchTables batch = PagedBatch({{keys.count, 1}}, kHeads, kPageTokens).place(rig);
    batch.page_table = rig.input(keys.pages);
    rig.run<Attend>(
        {.batch = shape_of({{keys.count, 1}}),
         .heads = kHeads,
         .cache = format_,
         .score = {.scale = kScale, .learned_sinks = !sinks.empty()},
         .mask = {.extent = Mask::Extent::cross},
         .log_sums = earlier ? LogSums::merged : LogSums::written},
        {.queries = rig.input(tensor_of(DType::f32, {1, kHeads.query * kSize}, queries_)),
         .batch = batch,
         .cache = {.keys = rig.input(keys_.rows).data,
                   .values = rig.input(values_.rows).data,
                   .key_scales = reinterpret_cast<float*>(key_scales.matrix.data),
                   .value_scales = reinterpret_cast<float*>(value_scales.matrix.data)},
         .output = output.matrix,
         .score = {.sinks = rig.input(sinks)},
         .log_sums = reinterpret_cast<float*>(log_sums.matrix.data)});
    return {values_of(Rig::read(output)), values_of(Rig::read(log_sums))};
  }

  [[nodiscard]] Result formula(const Keys& keys, const std::vector<float>& sinks = {}) const {
    Result result;
    for (int head = 0; head < kHeads.query; ++head) {
      double total = sinks.empty() ? 0 : std::exp(double{sinks[head]});
      std::array<double, kValueSize> sums = {};
      for (int j = 0; j < keys.count; ++j) {
        const int slot = keys.pages[j / 16] * 32 + head / 2 * 16 + j % 16;
        const std::vector<double> key = decode(keys_, slot, head / 2);
        const std::vector<double> value = decode(values_, slot, head / 2);
        const double product =
            std::inner_product(key.begin(), key.end(), &queries_[head * kSize], 0.0);
        total += std::exp(kScale * product);
        for (int channel = 0; channel < kValueSize; ++channel) {
          sums[channel] += std::exp(kScale * product) * value[channel];
        }
      }
      for (int channel = 0; channel < kValueSize; ++channel) {
        result.output[head * kValueSize + channel] = static_cast<float>(sums[channel] / total);
      }
      result.log_sums[head] = static_cast<float>(std::log(total));
    }
    return result;
  }

 private:
  struct Pool {
    Tensor rows;
    std::vector<float> scales;
  };

  [[nodiscard]] Pool make_pool(Random random, std::int64_t size) const {
    const float deviation = format_.codes ? 32 : 1;
    std::vector<float> scales(kSlots);
    std::ranges::generate(scales, [&] { return random.uniform(0.01F, 0.05F); });
    return {random.tensor(format_.element(DType::f32), {kSlots, size}, deviation), scales};
  }

  [[nodiscard]] std::vector<double> decode(const Pool& pool, int slot, int head) const {
    std::vector<double> channels;
    for (const double code : values_of(pool.rows.slice(0, slot, slot + 1))) {
      channels.push_back(format_.codes ? code * pool.scales[format_.token_scales ? slot : head]
                                       : code);
    }
    return channels;
  }

  CacheFormat format_;
  std::vector<float> queries_ = Random(1).bells(kHeads.query * kSize);
  Pool keys_ = make_pool(Random(2), kSize);
  Pool values_ = format_.latent ? keys_ : make_pool(Random(3), kValueSize);
};

void expect_near(const Result& actual, const Result& expected) {
  EXPECT_THAT(actual.output, Pointwise(testing::FloatNear(1e-6F), expected.output));
  EXPECT_THAT(actual.log_sums, Pointwise(testing::FloatNear(1e-6F), expected.log_sums));
}

TEST(ReferenceCache, HoldsCodesTimesScales) {
  std::vector<CacheFormat> formats(kCodedFormats.begin(), kCodedFormats.end());
  formats.emplace_back();
  const Keys keys = {.pages = {2, 0}, .count = 27};
  for (const CacheFormat& format : formats) {
    for (const CacheFormat& variant : {format, as_latent(format)}) {
      SCOPED_TRACE(format_label(variant));
      const Probe probe(variant);
      expect_near(probe.run(keys), probe.formula(keys));
    }
  }
}

TEST(ReferenceLogSums, MergePartsIntoTheWholeWithOneSink) {
  const Probe probe({});
  const std::vector<float> sinks = {3, -1, 5, kNoKeys};
  const Result first = probe.run({.pages = {1}, .count = 16}, sinks);
  expect_near(probe.run({.pages = {2, 0}, .count = 21}, {}, first),
              probe.formula({.pages = {1, 2, 0}, .count = 37}, sinks));
}

TEST(ReferenceLogSums, OfNoKeysAreMinusInfinityOrTheSink) {
  const Probe probe({});
  for (const Result& result : {probe.run({}), probe.run({}, {}, Result{})}) {
    EXPECT_THAT(result.output, Each(0));
    EXPECT_THAT(result.log_sums, Each(kNoKeys));
  }
  const std::vector<float> sinks = {3, -1, 5, kNoKeys};
  EXPECT_THAT(probe.run({}, sinks).output, Each(0));
  EXPECT_EQ(probe.run({}, sinks).log_sums, sinks);
}

TEST(ReferenceLogSums, OfNoKeysLeaveTheOtherPartAsItIs) {
  const Probe probe({});
  const Keys keys = {.pages = {1}, .count = 9};
  expect_near(probe.run({}, {}, probe.run(keys)), probe.formula(keys));
  expect_near(probe.run(keys, {}, Result{}), probe.formula(keys));
}

}  // namespace
}  // namespace narrowgauge::test
