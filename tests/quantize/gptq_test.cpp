#include "quantize/methods/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/selection.h"
#include "quantize/calibration_data.h"
#include "quantize/methods/clipping.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

/// Neither is a multiple of any group or tile.
constexpr std::int64_t kChannels = 37;
constexpr std::int64_t kInputs = 203;

const Scheme kInt4 = Scheme::named("w4a16");

Tensor make_weight() {
  return Random(3).tensor(DType::bf16, {kChannels, kInputs}, 0.02F);
}

/// By Gauss-Jordan elimination.
Doubles inverse_of(Doubles matrix) {
  for (std::size_t pivot = 0; pivot < matrix.size(); ++pivot) {
    const double divisor = std::exchange(matrix[pivot][pivot], 1);
    for (double& value : matrix[pivot]) {
      value /= divisor;
    }
    for (std::size_t row = 0; row < matrix.size(); ++row) {
      const double multiple = row == pivot ? 0 : std::exchange(matrix[row][pivot], 0);
      for (std::size_t column = 0; column < matrix.size(); ++column) {
        matrix[row][column] -= multiple * matrix[pivot][column];
      }
    }
  }
  return matrix;
}

/// Equations 2 and 3 of the paper, in fp64, under the scales of rounding to nearest.
std::vector<float> textbook_codes(const Tensor& weight, Doubles hessian, bool act_order) {
  std::vector<std::int64_t> order(kInputs);
  std::iota(order.begin(), order.end(), 0);
  if (act_order) {
    std::ranges::sort(order, std::greater(), [&](std::int64_t k) { return hessian[k][k]; });
  }
  double trace = 0;
  for (const std::int64_t k : order) {
    trace += hessian[k][k];
  }
  for (const std::int64_t k : order) {
    hessian[k][k] += 0.01 * trace / kInputs;
  }

  Doubles inverse = inverse_of(hessian);
  const std::vector<float> given = values_of(weight);
  std::vector<double> values(given.begin(), given.end());
  const std::vector<float> scales = values_of(quantize(weight, kInt4).scales().value());
  std::vector<float> codes(values.size());
  for (const std::int64_t k : order) {
    const std::vector<double> row = inverse[k];
    for (std::int64_t n = 0; n < kChannels; ++n) {
      const double scale = scales[n * 2 + k / 128];
      const double code = std::clamp(std::nearbyint(values[n * kInputs + k] / scale), -8.0, 7.0);
      const double error = (values[n * kInputs + k] - code * scale) / row[k];
      for (std::int64_t other = 0; other < kInputs; ++other) {
        values[n * kInputs + other] -= error * row[other];
      }
      codes[n * kInputs + k] = static_cast<float>(code);
    }
    for (std::int64_t i = 0; i < kInputs; ++i) {
      for (std::int64_t j = 0; j < kInputs; ++j) {
        inverse[i][j] -= row[i] * row[j] / row[k];
      }
    }
  }
  return codes;
}

class GptqTest : public DeviceTest {};

TEST_P(GptqTest, GivesTheTextbooksCodes) {
  Context context(GetParam());
  const Tensor weight = make_weight();
  const Tensor inputs = correlated_inputs(2100, kInputs, 1);
  const InputStatistics statistics = statistics_of(context, inputs);
  const Doubles hessian = hessian_of(inputs);
  for (const bool act_order : {false, true}) {
    const Gptq gptq(statistics, {.act_order = act_order, .clip = false});
    const std::vector<float> codes = values_of(gptq.quantize({weight, kInt4}).codes());
    const std::vector<float> expected = textbook_codes(weight, hessian, act_order);

    // A value within fp32's error of a tie may go the other way, and change its channel's rest.
    int equal_channels = 0;
    for (std::int64_t first = 0; first < std::ssize(codes); first += kInputs) {
      equal_channels += std::equal(&codes[first], &codes[first] + kInputs, &expected[first]);
    }
    EXPECT_GE(equal_channels, kChannels - 2) << "act-order " << act_order;
  }
}

TEST_P(GptqTest, HalvesTheErrorOnOtherInputsInEveryFormat) {
  Context context(GetParam());
  const Tensor weight = make_weight();
  const Gptq gptq(statistics_of(context, correlated_inputs(1000, kInputs, 1)));
  const Tensor held_out = correlated_inputs(100, kInputs, 2);
  for (const Scheme& scheme : every_weight_format()) {
    const QuantizedWeight result = gptq.quantize({weight, scheme});
    EXPECT_FALSE(result.tensors().groups.has_value());
    EXPECT_LT(output_error(held_out, weight, result),
              output_error(held_out, weight, quantize(weight, scheme)) / 2)
        << scheme.name();
  }
}

TEST_P(GptqTest, DoesNoHarmWithASingularHessian) {
  Context context(GetParam());
  const Tensor weight = make_weight();
  const Tensor held_out = correlated_inputs(100, kInputs, 2);
  const double plain = output_error(held_out, weight, quantize(weight, kInt4));
  for (const std::int64_t rows : {1, 5, 100}) {
    const Gptq gptq(statistics_of(context, correlated_inputs(rows, kInputs, 1)));
    EXPECT_LT(output_error(held_out, weight, gptq.quantize({weight, kInt4})), plain) << rows;
  }
}

TEST_P(GptqTest, KeepsDeadInputsAndZeroChannels) {
  constexpr std::int64_t kDead = 7;
  Context context(GetParam());
  const Tensor weight = make_weight();
  store_row(weight, 0, std::vector<float>(kInputs));
  Indices live = index_range(0, kInputs, kInputs);
  live[kDead] = kPadding;
  const Tensor inputs = take_columns(correlated_inputs(500, kInputs, 1), live);
  const Gptq gptq(statistics_of(context, inputs), {.clip = false});

  // No error passes through a dead input, so its weights are rounded to nearest.
  EXPECT_TRUE(all_equal(take_columns(gptq.quantize({weight, kInt4}).codes(), {kDead}),
                        take_columns(quantize(weight, kInt4).codes(), {kDead})));
  for (const Scheme& scheme : every_weight_format()) {
    EXPECT_EQ(load_row(dequantize(gptq.quantize({weight, scheme})), 0), std::vector<float>(kInputs))
        << scheme.name();
  }
}

TEST_P(GptqTest, RoundsToNearestWhatWasNeverReached) {
  Context context(GetParam());
  const WeightJob job = {make_weight(), kInt4};
  const Tensor expected = dequantize(quantize_clipped(context, job));
  for (const std::int64_t rows : {0, 4}) {
    const Gptq gptq(statistics_of(context, zero_filled(DType::f32, {rows, kInputs})));
    EXPECT_TRUE(all_equal(dequantize(gptq.quantize(job)), expected)) << rows;
  }
  const Gptq unclipped(statistics_of(context, zero_filled(DType::f32, {0, kInputs})),
                       {.clip = false});
  EXPECT_TRUE(
      all_equal(dequantize(unclipped.quantize(job)), dequantize(quantize_nearest(context, job))));
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(GptqTest);

TEST(GptqOnTheCpu, RaisesADampingThatRoundingErrorsOutweigh) {
  constexpr std::int64_t kRows = 1 << 21;
  Context context(Device::cpu());
  // So many rows are trusted, but they have rank 1, and their fp32 sums are far from exact.
  const Tensor row = tensor_of(DType::f32, {8}, {0.1F, 0.7F, 1.3F, 0.9F, 1.1F, 0.3F, 1.7F, 0.6F});
  InputStatistics statistics(context, 8, InputStatistics::Detail::hessian);
  statistics.add(Tensor::view(row.data(), DType::f32, {kRows, 8}, {.strides = {0, 1}}));
  const Gptq gptq(statistics, {.damping = 1e-6F});
  EXPECT_GT(gptq.damping(), 1e-6F);

  const Tensor weight = Random(3).tensor(DType::f32, {kChannels, 8});
  EXPECT_LT(output_error(row, weight, gptq.quantize({weight, kInt4})),
            output_error(row, weight, quantize(weight, kInt4)));
}

TEST(GptqOnTheCpu, TreatsChannelsAlikeInEverySlab) {
  constexpr std::int64_t kMany = 8192 + 128;
  Context context(Device::cpu());
  const Tensor weight = Random(3).tensor(DType::f16, {kMany, 40});
  const Gptq gptq(statistics_of(context, correlated_inputs(100, 40, 1)));
  for (const char* name : {"w4a8-int8", "w8a8-fp8-block"}) {
    const Scheme scheme = Scheme::named(name);
    const Tensor whole = dequantize(gptq.quantize({weight, scheme}));
    const Tensor end = dequantize(gptq.quantize({weight.slice(0, kMany - 256, kMany), scheme}));
    EXPECT_TRUE(all_equal(whole.slice(0, kMany - 256, kMany), end)) << name;
  }
}

TEST(GptqArguments, AreChecked) {
  Context context(Device::cpu());
  const Tensor inputs = correlated_inputs(4, 32, 1);
  const InputStatistics statistics = statistics_of(context, inputs);
  EXPECT_REFUSED(Gptq(statistics_of(context, inputs, InputStatistics::Detail::columns)), "Hessian");
  EXPECT_REFUSED(Gptq(statistics, {.damping = 0}), "damping must be");
  EXPECT_REFUSED(Gptq(statistics).quantize({make_weight(), kInt4}), "are of 32 inputs");
  EXPECT_REFUSED(Gptq(statistics).quantize({inputs, {}}), "must quantize its weights");
  store_row(inputs, 2, std::vector<float>(32, NAN));
  EXPECT_REFUSED(Gptq(statistics).quantize({inputs, kInt4}), "must be finite");
}

}  // namespace
}  // namespace narrowgauge::test
