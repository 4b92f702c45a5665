#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "layers/context_impl.h"
#include "quantize/calibration_data.h"
#include "quantize/methods/static_scales.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using testing::ElementsAre;
using Detail = InputStatistics::Detail;

class Statistics : public DeviceTest {};

TEST_P(Statistics, SummariseEachColumn) {
  Context context(GetParam());
  const Tensor inputs = tensor_of(DType::bf16, {4, 3}, {1, -2, 0, 3, -2, 0, -8, -4, 0, 0, -8, 0});
  InputStatistics statistics = statistics_of(context, inputs, Detail::columns);
  const ColumnSummary summary = statistics.summary();
  EXPECT_EQ(summary.rows, 4);
  EXPECT_THAT(summary.mean_magnitudes, ElementsAre(3, 4, 0));
  EXPECT_THAT(summary.mean_squares, ElementsAre(18.5, 22, 0));
  EXPECT_THAT(summary.least, ElementsAre(-8, -8, 0));
  EXPECT_THAT(summary.greatest, ElementsAre(3, 0, 0));

  statistics.divide_columns(std::vector<float>{2, 0.5, 1});
  EXPECT_THAT(statistics.summary().largest_magnitudes(), ElementsAre(4, 16, 0));
  EXPECT_THAT(statistics.summary().mean_squares, ElementsAre(4.625, 88, 0));
}

TEST_P(Statistics, GiveTheHessianOfTheDividedInputsInAnyOrder) {
  constexpr std::int64_t kColumns = 150;
  Context context(GetParam());
  const Tensor inputs = correlated_inputs(100, kColumns, 1);
  Random random(2);
  std::vector<float> scales(kColumns);
  std::ranges::generate(scales, [&] { return random.uniform(0.5F, 2); });
  const std::vector<std::int32_t> order = random.permutation(kColumns);

  InputStatistics statistics = statistics_of(context, inputs);
  statistics.divide_columns(scales);
  const std::vector<float> actual =
      values_of(transfer(statistics.hessian(order, 3), Device::cpu()));

  const Doubles expected = hessian_of(inputs);
  for (std::int64_t index = 0; index < kColumns * kColumns; ++index) {
    const std::int32_t a = order[index / kColumns];
    const std::int32_t b = order[index % kColumns];
    const double divisor = double{scales[a]} * scales[b];
    const double size = std::sqrt(expected[a][a] * expected[b][b]) / divisor + 3;
    ASSERT_NEAR(actual[index], expected[a][b] / divisor + (a == b ? 3 : 0), 2e-6 * size) << index;
  }
}

TEST_P(Statistics, NameAColumnThatIsNotFinite) {
  Context context(GetParam());
  for (const float bad :
       {std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity(), 1e30F}) {
    const Tensor inputs = tensor_of(DType::f32, {3, 2}, {1, bad, 2, 3, 4, 5});
    EXPECT_REFUSED(statistics_of(context, inputs).summary(), "in column 1") << bad;
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Statistics);

TEST(StatisticsArguments, AreChecked) {
  Context context(Device::cpu());
  InputStatistics statistics(context, 4, Detail::hessian);
  EXPECT_REFUSED(InputStatistics(context, 0, Detail::columns), "K must be 1");
  EXPECT_REFUSED(statistics.add(Tensor::allocate(DType::f32, {2, 5})), "floats [..., 4]");
  EXPECT_REFUSED(statistics.add(Tensor::allocate(DType::i8, {2, 4})), "floats [..., 4]");
  EXPECT_REFUSED(statistics.divide_columns(std::vector<float>{1, 0, 1, 1}), "positive, got 0");
  EXPECT_REFUSED(statistics.hessian({0, 1, 2, 3}, 0), "no Hessian");
}

ColumnSummary summary_of(const std::vector<float>& row) {
  Context context(Device::cpu());
  return statistics_of(context, tensor_of(DType::f32, {1, std::ssize(row)}, row)).summary();
}

TEST(StaticScales, CoverTheInputs) {
  const ColumnSummary summary = summary_of({-10, 41, 0, 3});
  EXPECT_FLOAT_EQ(static_input_scale(summary, kInt8Tensor).value().scale, 41.0F / 127);
  EXPECT_FLOAT_EQ(static_input_scale(summary, kFp8Tokens).value().scale, 41.0F / 448);
  EXPECT_FLOAT_EQ(static_input_scale(summary, nvfp4(kPerRow)).value().scale, 41.0F / 2688);
  const InputScale shifted = static_input_scale(summary, with_zeros(kInt8Tensor)).value();
  EXPECT_FLOAT_EQ(shifted.scale, 0.2F);
  EXPECT_EQ(shifted.zero_point, -78);
  EXPECT_REFUSED(static_input_scale(summary, mx(DType::e4m3)), "take no static scale");
}

TEST(StaticScales, CoverEachHeadOfACache) {
  const ColumnSummary summary = summary_of({1, -224, 0, 0, 896, 2});
  EXPECT_THAT(static_cache_scales(summary, DType::e4m3, 1), ElementsAre(2));
  EXPECT_THAT(static_cache_scales(summary, DType::e4m3, 3), ElementsAre(0.5, 2, 2));
  EXPECT_REFUSED(static_cache_scales(summary, DType::e4m3, 4), "heads must divide 6");
}

TEST(StaticScales, AreNotInventedWithoutInputs) {
  const ColumnSummary summary = summary_of({0, 0});
  EXPECT_FALSE(static_input_scale(summary, kInt8Tensor).has_value());
  EXPECT_TRUE(static_cache_scales(summary, DType::i8, 2).empty());
}

}  // namespace
}  // namespace narrowgauge::test
