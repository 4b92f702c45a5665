#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/samples.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

Scheme int4_with(DType scale_type) {
  return {.weights =
              Quantization{.element = i4, .block = {.columns = 32}, .scale_type = scale_type}};
}

TEST(Schemes, AreNamedAfterTheirPreset) {
  for (const std::string_view name : Scheme::names()) {
    EXPECT_EQ(Scheme::named(name).name(), name);
  }
  EXPECT_EQ(Scheme::named("w4a16").with_group_size(32).name(), "w4a16 (group 32)");
  EXPECT_EQ(Scheme::named("w4a16").with_group_size(Block::kWhole).name(), "w4a16 (per channel)");
  EXPECT_EQ(int4_with(f16).name(), "w4a16 (group 32, float16 scales)");
  EXPECT_EQ(Scheme::named("w4a8-int8").with_group_size(0).name(), "w4a8-int8 (per channel)");
  EXPECT_EQ(Scheme{.weights = Scheme::named("nvfp4").weights}.name(), "nvfp4 (weight-only)");
  EXPECT_EQ((Scheme{Scheme::named("mxfp4").weights, Quantization{.element = e4m3}}.name()),
            "mxfp4 (float8_e4m3fn activations)");
  std::set<std::string> names;
  for (const Scheme& scheme : quantized_schemes()) {
    EXPECT_TRUE(names.insert(scheme.name()).second) << scheme.name();
  }
}

TEST(Schemes, AllRunWeightOnly) {
  for (const Scheme& scheme : quantized_schemes()) {
    EXPECT_NO_THROW(validate(Scheme{.weights = scheme.weights})) << scheme.name();
  }
}

TEST(Schemes, GiveQServeASecondLevelOnlyWithGroups) {
  const Scheme per_channel = Scheme::named("w4a8-int8").with_group_size(Block::kWhole);
  EXPECT_EQ(per_channel.weights, (Quantization{i4, kPerRow, f32, ZeroPoints::integer}));
  EXPECT_EQ(per_channel.with_group_size(128), Scheme::named("w4a8-int8"));
}

TEST(Schemes, RefuseWhatNoKernelRuns) {
  EXPECT_REFUSED(Scheme::named("w3a16"), "unknown scheme 'w3a16'; choose from none, w8a16, w4a16");
  EXPECT_REFUSED(Scheme::named("none").with_group_size(64), "none has no weight scales");
  EXPECT_REFUSED(Scheme::named("w8a8-int8").with_group_size(48),
                 "w8a8-int8 (group 48) is not supported");
  for (const std::int64_t group : {48L, -32L, 1L << 62}) {
    EXPECT_REFUSED(Scheme::named("w4a16").with_group_size(group), "multiple of 32");
  }
  EXPECT_REFUSED(validate(Scheme{.activations = Quantization{}}), "need quantized weights");
  EXPECT_REFUSED(Scheme::named("mxfp4").with_group_size(16), "16 under float8_e4m3fn scales");

  const auto weights = [](const Quantization& format) { validate(Scheme{.weights = format}); };
  EXPECT_REFUSED(weights({e5m2}), "float8_e5m2 weights with unquantized activations is not");
  EXPECT_REFUSED(weights({e2m1, {}, f32, ZeroPoints::integer}), "only integer weights have zero");
  EXPECT_REFUSED(weights({i8, {.columns = 32}, u8}), "uint8 scales need int4 groups");
  EXPECT_REFUSED(weights({i4, {.columns = 32}, e8m0}), "integer weights need float32");
  EXPECT_REFUSED(weights({i8, {.rows = -1}}), "1 to 2^30 rows");
  EXPECT_REFUSED(weights({.outer_block = Block{.rows = 2}}), "per channel or per tensor");

  const auto product = [](std::string_view preset, const Quantization& activations) {
    validate(Scheme{Scheme::named(preset).weights, activations});
  };
  for (const std::string_view preset : {"nvfp4", "w8a16", "w4a8-int8"}) {
    EXPECT_REFUSED(product(preset, {e4m3, {.columns = 128}}), "in groups of 128 take no int8");
  }
  EXPECT_REFUSED(product("w4a16", {.zero_points = ZeroPoints::integer}), "with zero points need");
  EXPECT_REFUSED(product("w8a16", {i8, {.columns = 128}}), "per token or per tensor");
  EXPECT_REFUSED(product("mxfp8", {e4m3, {.columns = 64}, e8m0}), "in groups of 32");
  EXPECT_REFUSED(product("nvfp4", {e2m1, {.columns = 16}, e4m3}), "with an outer scale");
  EXPECT_REFUSED(product("w8a8-fp8", {e4m3, {}, f32, ZeroPoints::integer}),
                 "only int8 activations");
}

TEST(Quantize, TurnsTheLongerSideTowardsTheLowestCode) {
  const Tensor weight =
      tensor_of(f32, {3, 4}, {-16, 3, 5, 13.2F, 4, -1.3F, 0.2F, -3, -30, 30, 2, 6});
  const QuantizedWeight quantized = quantize(weight, int4_with(f32));
  EXPECT_EQ(values_of(quantized.scales().value()), Values({2, -0.5F, 4}));
  EXPECT_EQ(values_of(quantized.codes()), Values({-8, 2, 2, 7, -8, 3, 0, 6, -8, 7, 0, 2}));
}

TEST(Quantize, MapsTheLargestFp8WeightTo448) {
  const QuantizedWeight quantized =
      quantize(tensor_of(f32, {1, 3}, {896, -38, 0.6F}), Scheme::named("w8a8-fp8"));
  EXPECT_EQ(values_of(quantized.scales().value()), Values({2}));
  EXPECT_EQ(values_of(quantized.codes()), Values({448, -20, 0.3125F}));
}

TEST(Quantize, WidensAnAsymmetricRangeToHoldZero) {
  const Tensor weight = tensor_of(f32, {2, 3}, {-6, 24, 2.9F, 15, 7, 3});
  const QuantizedWeight integer =
      quantize(weight, {.weights = Quantization{i4, kPerRow, f16, ZeroPoints::integer}});
  EXPECT_EQ(values_of(integer.scales().value()), Values({2, 1}));
  EXPECT_EQ(values_of(integer.tensors().zeros.value()), Values({-5, -8}));
  EXPECT_EQ(values_of(integer.codes()), Values({-8, 7, -4, 7, -1, -5}));
  const QuantizedWeight offset =
      quantize(weight, {.weights = Quantization{i4, kPerRow, f16, ZeroPoints::offset}});
  EXPECT_EQ(values_of(offset.tensors().zeros.value()), Values({10, 8}));
  EXPECT_EQ(values_of(dequantize(offset)), Values({-6, 24, 2, 15, 7, 3}));
}

/// Zeros, but for `value` at each `[row, column]`.
Tensor sparse(const Shape& shape, const std::vector<Element>& entries) {
  Values values(shape[0] * shape[1]);
  for (const Element& entry : entries) {
    values[entry.row * shape[1] + entry.column] = static_cast<float>(entry.value);
  }
  return tensor_of(f32, shape, values);
}

TEST(Quantize, GivesPartialFp8BlocksTheirOwnScales) {
  constexpr float kEmpty = 0x1p-24F;
  const Tensor weight = sparse({576, 130}, {{127, 127, 896}, {128, 128, -448 * 3}, {575, 0, 224}});
  EXPECT_EQ(values_of(quantize(weight, Scheme::named("w8a8-fp8-block")).scales().value()),
            Values({2, kEmpty, kEmpty, 3, kEmpty, kEmpty, kEmpty, kEmpty, 0.5F, kEmpty}));
  EXPECT_EQ(values_of(quantize(weight, Scheme::named("w8a8-fp8-tensor")).scales().value()),
            Values({3}));
}

TEST(Quantize, DividesNvfp4ByTheRoundedBlockScale) {
  // 2 x 6 x 17 asks for a scale of 17, which e4m3 makes 16. Under 17, 2 x 42 would round to 2.
  const Tensor weight = sparse({1, 33}, {{0, 0, 2 * 2688}, {0, 16, 2 * 6 * 17}, {0, 17, 2 * 42}});
  const QuantizedWeight quantized = quantize(weight, Scheme::named("nvfp4"));
  EXPECT_EQ(values_of(quantized.tensors().outer_scales.value()), Values({2}));
  EXPECT_EQ(values_of(quantized.scales().value()), Values({448, 16, 0x1p-9F}));
  EXPECT_TRUE(all_equal(quantized.codes(), sparse({1, 33}, {{0, 0, 6}, {0, 16, 6}, {0, 17, 3}})));
}

TEST(Quantize, ScalesMxBlocksByTheSchemesRule) {
  const Tensor weight = sparse({1, 33}, {{0, 0, 7}, {0, 1, -1}});
  Scheme scheme = Scheme::named("mxfp4");
  EXPECT_EQ(values_of(quantize(weight, scheme).scales().value()), Values({2, 0x1p-127F}));
  EXPECT_TRUE(
      all_equal(dequantize(quantize(weight, scheme)), sparse({1, 33}, {{0, 0, 8}, {0, 1, -1}})));
  scheme.weights.value().scale_rule = ScaleRule::floor;
  EXPECT_TRUE(
      all_equal(dequantize(quantize(weight, scheme)), sparse({1, 33}, {{0, 0, 6}, {0, 1, -1}})));
}

TEST(Quantize, KeepsBothLevelsOfQServeWithinInt8) {
  const Tensor weight = sparse({1, 130}, {{0, 0, 238}, {0, 1, -238}, {0, 128, 60}});
  const QuantizedWeight quantized = quantize(weight, Scheme::named("w4a8-int8"));
  EXPECT_EQ(values_of(quantized.tensors().outer_scales.value()), Values({2}));
  EXPECT_EQ(values_of(quantized.scales().value()), Values({16, 2}));
  EXPECT_EQ(values_of(quantized.tensors().zeros.value()), Values({-1, -8}));
  EXPECT_TRUE(all_equal(dequantize(quantized),
                        sparse({1, 130}, {{0, 0, 224}, {0, 1, -224}, {0, 128, 60}})));
}

TEST(Quantize, SpreadsAwqWeightsOverTheRangeOfFp8) {
  const QuantizedWeight quantized =
      quantize(sparse({2, 1}, {{0, 0, -896}, {1, 0, -16}}), Scheme::named("w4a8-fp8"));
  EXPECT_EQ(values_of(quantized.tensors().outer_scales.value()), Values({2}));
  EXPECT_EQ(values_of(quantized.scales().value()), Values({56, 1}));
}

/// Half the distance between the two codes around `code`.
double half_step(DType element, double code) {
  if (element == e2m1) {
    return std::abs(code) < 2 ? 0.25 : std::abs(code) < 4 ? 0.5 : 1;
  }
  return element == e4m3 ? rounding_error(e4m3, code) : 0.5;
}

TEST(Quantize, LeavesEachWeightWithinHalfAStep) {
  const Tensor weight = tensor_of(bf16, {131, 577}, Random(1).activations(131, 577, 0.5F));
  for (const Scheme& scheme : quantized_schemes()) {
    const Quantization& format = scheme.weights.value();
    const QuantizedWeight quantized = quantize(weight, scheme);
    const Values scales = values_of(quantized.scales().value());
    const Values outer =
        values_of(quantized.tensors().outer_scales.value_or(tensor_of(f32, {1}, {1})));
    const std::int64_t groups = columns_of(quantized.scales().value());
    // A scale that was rounded down leaves the very largest weights beyond the last code.
    const double shortfall = is_float(format.scale_type) ? unit_roundoff(format.scale_type) : 0;
    const double codes_crossed = std::exp2(bit_width(format.element));
    EXPECT_TRUE(all_near(dequantize(quantized), weight, [&](const Element& element) {
      const double step = std::abs(scales[block_index(element.row, format.block.rows) * groups +
                                          block_index(element.column, format.block.columns)] *
                                   outer[outer.size() == 1 ? 0 : element.row]);
      const double reach = format.zero_points == ZeroPoints::none ? std::abs(element.value)
                                                                  : 1.5 * codes_crossed * step;
      return half_step(format.element, element.value / step) * step + reach * (shortfall + 0x1p-22);
    })) << scheme.name();
  }
}

TEST(Quantize, BeatsTheUnsignedDivisors) {
  constexpr std::int64_t kGroup = 128;
  const Tensor weight = Random(1).tensor(f32, {500, kGroup});
  const Values exact = values_of(weight);
  const Values ours = values_of(dequantize(quantize(weight, Scheme::named("w4a16"))));
  for (const float divisor : {7.0F, 7.5F, 8.0F}) {
    double our_error = 0;
    double their_error = 0;
    for (std::int64_t begin = 0; begin < std::ssize(exact); begin += kGroup) {
      const auto [lowest, highest] = std::ranges::minmax(std::span(exact).subspan(begin, kGroup));
      const float step = std::max(-lowest, highest) / divisor;
      for (std::int64_t i = begin; i < begin + kGroup; ++i) {
        our_error += std::pow(ours[i] - exact[i], 2);
        their_error += std::pow(round_to(i4, exact[i] / step) * step - exact[i], 2);
      }
    }
    EXPECT_LT(our_error, their_error) << divisor;
  }
}

TEST(Quantize, GivesZeroAndTinyBlocksUsableScales) {
  for (const Scheme& scheme : quantized_schemes()) {
    for (const float largest : {0.0F, 1e-44F, 1e-36F, 1e-9F, 1.0F}) {
      const Tensor weight = tensor_of(f32, {3, 2}, {0, -0.0F, largest * 1e-30F, 0, -largest, 0});
      const QuantizedWeight quantized = quantize(weight, scheme);
      EXPECT_EQ(std::ranges::count(values_of(quantized.scales().value()), 0), 0) << scheme.name();
      EXPECT_TRUE(all_near(dequantize(quantized), weight,
                           [&](const Element& element) {
                             const bool has_offsets =
                                 scheme.weights.value().zero_points == ZeroPoints::offset;
                             return has_offsets && element.row > 0 ? largest
                                                                   : std::abs(element.value);
                           }))
          << scheme.name() << ", " << largest;
      if (largest == 0) {
        EXPECT_EQ(values_of(quantized.codes()), Values(6)) << scheme.name();
      }
    }
  }
}

TEST(Quantize, TakesHugeWeightsAndNoRows) {
  const Tensor huge = tensor_of(f32, {1, 2}, {1.5e38F, -1.5e38F});
  for (const std::string_view name : Scheme::names()) {
    const Scheme scheme = Scheme::named(name);
    EXPECT_TRUE(all_near(dequantize(quantize(huge, scheme)), huge, [](const Element& element) {
      return std::abs(element.value) / 6;
    })) << name;
    EXPECT_EQ(dequantize(quantize(Tensor::allocate(f32, {0, 5}), scheme)).shape(), Shape({0, 5}));
  }
}

TEST(Quantize, ReadsTransposedWeights) {
  const Tensor stored = Random(1).tensor(f16, {131, 70});
  for (const std::string_view name : Scheme::names()) {
    const Scheme scheme = Scheme::named(name);
    EXPECT_TRUE(all_equal(dequantize(quantize(stored.transposed(), scheme)),
                          dequantize(quantize(convert(stored.transposed(), f32), scheme))));
  }
}

TEST(Quantize, NamesTheFirstWeightThatIsNotFinite) {
  const Tensor weight = Random(1).tensor(bf16, {3000, 300});
  store_number(bytes_in(weight).data(), bf16, 2900 * 300 + 7,
               std::numeric_limits<float>::quiet_NaN());
  for (const std::string_view name : Scheme::names()) {
    EXPECT_REFUSED(quantize(weight, Scheme::named(name)), "got nan at [2900, 7]");
  }
  store_number(bytes_in(weight).data(), bf16, 2 * 300 + 257,
               -std::numeric_limits<float>::infinity());
  EXPECT_REFUSED(quantize(weight, Scheme::named("w4a16")), "got -inf at [2, 257]");
}

TEST(Quantize, RefusesWhatItCannotRepresent) {
  const Scheme int8 = Scheme::named("w8a8-int8");
  EXPECT_REFUSED(quantize(Tensor::allocate(f32, {4}), int8), "must be [N, K], got [4]");
  EXPECT_REFUSED(quantize(Tensor::allocate(i8, {4, 4}), int8), "got int8");
  EXPECT_REFUSED(quantize(Tensor::allocate(f32, {4, 0}), int8), "K = 0");
  EXPECT_REFUSED(quantize(Tensor::allocate(f32, {1, 131072}), int8), "at most 131071");
  EXPECT_REFUSED(quantize(tensor_of(f32, {1, 1}, {1e7F}), int4_with(f16)),
                 "too large for float16 scales");
}

}  // namespace
}  // namespace narrowgauge::test
