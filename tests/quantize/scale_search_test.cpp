#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "formats/selection.h"
#include "quantize/calibration_data.h"
#include "quantize/methods/clipping.h"
#include "quantize/methods/column_scales.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

// The searches: for the scales of blocks, and for those of columns.
namespace narrowgauge::test {
namespace {

using testing::Each;
using testing::FloatEq;
using Detail = InputStatistics::Detail;

constexpr std::int64_t kChannels = 37;
constexpr std::int64_t kInputs = 203;

const Scheme kInt4 = Scheme::named("w4a16");

Tensor make_weight(std::uint64_t seed = 3) {
  return Random(seed).tensor(DType::bf16, {kChannels, kInputs}, 0.02F);
}

Tensor divide_columns(const Tensor& inputs, std::vector<float> scales) {
  for (float& scale : scales) {
    scale = 1 / scale;
  }
  return multiply_columns(inputs, scales);
}

class ScaleSearch : public DeviceTest {};

TEST_P(ScaleSearch, NeverRaisesTheErrorOfTheWeights) {
  Context context(GetParam());
  const Tensor weight = make_weight();
  for (const Scheme& scheme : every_weight_format()) {
    const double plain = weight_error(weight, quantize(weight, scheme));
    const double clipped = weight_error(weight, quantize_clipped(context, {weight, scheme}));
    const bool has_4_bits = bit_width(scheme.weights.value().element) == 4;
    EXPECT_LE(clipped, plain * (has_4_bits ? 0.99 : 1 + 1e-5)) << scheme.name();
  }
}

TEST_P(ScaleSearch, GainsFromEachDetailOfTheStatistics) {
  Context context(GetParam());
  const WeightJob job = {make_weight(), kInt4};
  const Tensor inputs = correlated_inputs(500, kInputs, 1);
  const auto error_of = [&, held_out = correlated_inputs(200, kInputs, 2)](const auto& result) {
    return output_error(held_out, job.weight, result);
  };
  const double blind = error_of(quantize_clipped(context, job));
  const double diagonal =
      error_of(quantize_clipped(statistics_of(context, inputs, Detail::columns), job));
  const double blocks = error_of(quantize_clipped(statistics_of(context, inputs), job));
  EXPECT_LT(diagonal, 0.8 * blind);
  EXPECT_LT(blocks, 0.9 * diagonal);
}

TEST_P(ScaleSearch, AwqProtectsTheLargeInputs) {
  Context context(GetParam());
  const std::array<WeightJob, 2> jobs = {{{make_weight(3), kInt4}, {make_weight(4), kInt4}}};
  const Tensor held_out = correlated_inputs(200, kInputs, 2);
  for (const Detail detail : {Detail::columns, Detail::hessian}) {
    const std::vector<float> scales =
        awq_scales(statistics_of(context, correlated_inputs(500, kInputs, 1), detail), jobs);
    for (const WeightJob& job : jobs) {
      const Tensor scaled = multiply_columns(job.weight, scales);
      EXPECT_LT(output_error(divide_columns(held_out, scales), scaled, quantize(scaled, kInt4)),
                0.7 * output_error(held_out, job.weight, quantize(job.weight, kInt4)));
    }
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(ScaleSearch);

TEST(ColumnScales, FollowSmoothQuantsFormula) {
  Context context(Device::cpu());
  const InputStatistics statistics =
      statistics_of(context, tensor_of(DType::f32, {2, 3}, {16, -1, 2, -4, 0.5, 9}));
  const std::array<WeightJob, 2> jobs = {{{tensor_of(DType::f32, {1, 3}, {1, -4, 0.5}), kInt4},
                                          {tensor_of(DType::f32, {1, 3}, {0.5, 2, -1}), kInt4}}};
  EXPECT_THAT(smoothing_scales(statistics, jobs),
              testing::ElementsAre(FloatEq(4), FloatEq(0.5), FloatEq(3)));
  EXPECT_THAT(smoothing_scales(statistics, jobs, {.strength = 1, .sources = {5, 0, 5}}),
              testing::ElementsAre(FloatEq(16), FloatEq(1), FloatEq(16)));
  EXPECT_REFUSED(smoothing_scales(statistics, jobs, {.strength = 2}), "0 to 1, got 2");
  EXPECT_REFUSED(awq_scales(statistics, jobs, {0}), "a source for each of 3");
}

TEST(ColumnScales, AreSharedAndModerateWhereInputsOrWeightsAreZero) {
  Context context(Device::cpu());
  Indices live = index_range(0, kInputs, kInputs);
  live[7] = kPadding;
  const InputStatistics statistics =
      statistics_of(context, take_columns(correlated_inputs(100, kInputs, 1), live));
  live[9] = kPadding;
  const std::array<WeightJob, 1> jobs = {{{take_columns(make_weight(), live), kInt4}}};
  ColumnSources sources = index_range(0, kInputs, kInputs);
  sources[100] = 3;

  for (const std::vector<float>& scales :
       {awq_scales(statistics, jobs, sources),
        smoothing_scales(statistics, jobs, {.sources = sources})}) {
    EXPECT_EQ(scales[100], scales[3]);
    EXPECT_GT(scales[3], scales[4]);
    EXPECT_LT(std::ranges::max(scales), 100 * std::ranges::min(scales));
  }
}

TEST(ColumnScales, AreOneForWhatWasNeverReached) {
  Context context(Device::cpu());
  const InputStatistics statistics(context, kInputs, Detail::hessian);
  const std::array<WeightJob, 1> jobs = {{{make_weight(), kInt4}}};
  EXPECT_THAT(awq_scales(statistics, jobs), Each(1));
  EXPECT_THAT(smoothing_scales(statistics, jobs), Each(1));
  EXPECT_TRUE(all_equal(quantize_clipped(statistics, jobs[0]).codes(),
                        quantize_clipped(context, jobs[0]).codes()));
}

TEST(OuterScale, IsSharedAmongWeightsOfOneFormat) {
  Context context(Device::cpu());
  const Scheme nvfp4 = Scheme::named("nvfp4");
  const auto filled = [](float value) {
    return tensor_of(DType::f32, {1, 16}, std::vector<float>(16, value));
  };
  std::array<WeightJob, 3> jobs = {{{filled(9), kInt4}, {filled(1), nvfp4}, {filled(-4), nvfp4}}};
  share_outer_scale(jobs);
  EXPECT_FALSE(jobs[0].outer_scale.has_value());
  const QuantizedWeight smaller = quantize_clipped(context, jobs[1]);
  EXPECT_THAT(values_of(smaller.tensors().outer_scales.value()), Each(FloatEq(4.0F / 2688)));
  EXPECT_THAT(values_of(dequantize(smaller)), Each(FloatEq(1)));
}

}  // namespace
}  // namespace narrowgauge::test
