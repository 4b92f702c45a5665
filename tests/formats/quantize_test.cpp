#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/join.h"
#include "formats/numbers.h"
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

std::vector<Scheme> quantized_schemes() {
  return {Scheme::named("w8a16"),
          Scheme::named("w4a16"),
          Scheme::named("w8a8-int8"),
          Scheme::named("w8a8-fp8"),
          Scheme::named("w8a16").with_group_size(96),
          int4_with(f16)};
}

TEST(Schemes, AreNamedAfterTheirPreset) {
  for (const std::string_view name : Scheme::names()) {
    EXPECT_EQ(Scheme::named(name).name(), name);
  }
  EXPECT_EQ(Scheme::named("w4a16").with_group_size(32).name(), "w4a16 (group 32)");
  EXPECT_EQ(Scheme::named("w4a16").with_group_size(Block::kWhole).name(), "w4a16 (per channel)");
  EXPECT_EQ(int4_with(f16).name(), "w4a16 (group 32, float16 scales)");
}

TEST(Schemes, RefuseWhatNoKernelRuns) {
  EXPECT_REFUSED(Scheme::named("w3a16"), "unknown scheme 'w3a16'; choose from none, w8a16, w4a16");
  EXPECT_REFUSED(Scheme::named("none").with_group_size(64), "none has no weight scales");
  EXPECT_REFUSED(Scheme::named("w8a8-int8").with_group_size(64),
                 "w8a8-int8 (group 64) is not supported");
  for (const std::int64_t group : {48L, -32L, 1L << 62}) {
    EXPECT_REFUSED(Scheme::named("w4a16").with_group_size(group), "multiple of 32");
  }
  EXPECT_REFUSED(
      validate(Scheme{.weights = Quantization{.element = i4}, .activations = Quantization{}}),
      "int4 weights with integer zero points");
  EXPECT_REFUSED(validate(Scheme{.activations = Quantization{}}), "need quantized weights");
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

TEST(Quantize, LeavesEachWeightWithinHalfAStep) {
  const Tensor weight = tensor_of(bf16, {33, 577}, Random(1).activations(33, 577));
  for (const Scheme& scheme : quantized_schemes()) {
    const QuantizedWeight quantized = quantize(weight, scheme);
    const WeightSpec spec = spec_of(quantized);
    const Tensor scale_tensor = quantized.scales().value();
    const Values scales = values_of(scale_tensor);
    EXPECT_TRUE(all_near(dequantize(quantized), weight, [&](const Element& element) {
      const double step = std::abs(
          scales[element.row * columns_of(scale_tensor) + element.column / spec.group_size()]);
      const double half = spec.element == e4m3 ? rounding_error(e4m3, element.value / step) : 0.5;
      // A scale that was rounded down leaves the very largest weights beyond the last code.
      return half * step +
             std::abs(element.value) * (unit_roundoff(scale_tensor.dtype()) + 0x1p-22);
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
  const Tensor weight = tensor_of(f32, {3, 2}, {0, -0.0F, 1e-44F, -1e-45F, 1e-9F, 0});
  for (const Scheme& scheme : quantized_schemes()) {
    const QuantizedWeight quantized = quantize(weight, scheme);
    for (const float scale : values_of(quantized.scales().value())) {
      EXPECT_TRUE(std::isnormal(scale)) << scheme.name() << ": " << scale;
    }
    EXPECT_TRUE(all_near(dequantize(quantized), weight,
                         [](const Element& element) { return std::abs(element.value); }));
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

TEST(QuantizedWeights, CheckTheirTensors) {
  const Scheme fp8 = Scheme::named("w8a8-fp8");
  const Tensor codes = tensor_of(e4m3, {2, 2}, {1, 2, 3, 4});
  const Tensor scales = tensor_of(f32, {2, 1}, {1, -2});
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const auto build = [&](const WeightTensors& tensors) { return QuantizedWeight(fp8, tensors); };

  EXPECT_EQ(build({codes, scales}).codes().data(), codes.data());
  EXPECT_EQ(values_of(dequantize(build({codes.transposed(), scales}))), Values({1, 3, -4, -8}));
  EXPECT_REFUSED(build({codes}), "needs scales");
  EXPECT_REFUSED(QuantizedWeight({}, {scales, scales}), "takes no scales");
  EXPECT_REFUSED(build({convert(codes, i8), scales}), "must be float8_e4m3fn, got int8");
  EXPECT_REFUSED(build({codes, scales.transposed()}), "must be float32 [2, 1], got float32 [1, 2]");
  EXPECT_REFUSED(build({codes, tensor_of(f32, {2, 1}, {1, nan})}), "got nan at [1, 0]");
  EXPECT_REFUSED(build({tensor_of(e4m3, {2, 2}, {1, 2, 3, -nan}), scales}),
                 "NaN, got one in row 1");
}

TEST(Join, StacksAndInterleavesRowsWithTheirScales) {
  const Tensor whole = Random(1).tensor(bf16, {6, 131});
  const Tensor pairs = Tensor::view(whole.data(), bf16, {3, 262});
  for (const std::string_view name : Scheme::names()) {
    const auto quantized = [&](const Tensor& part) { return quantize(part, Scheme::named(name)); };
    const Tensor expected = dequantize(quantized(whole));
    const std::array parts = {quantized(whole.slice(0, 0, 3)), quantized(whole.slice(0, 3, 4)),
                              quantized(whole.slice(0, 4, 6))};
    EXPECT_TRUE(all_equal(dequantize(join(parts)), expected)) << name;
    EXPECT_TRUE(all_equal(dequantize(interleave(quantized(pairs.slice(1, 0, 131)),
                                                quantized(pairs.slice(1, 131, 262)))),
                          expected))
        << name;
  }
}

TEST(Join, RefusesPartsThatDisagree) {
  const auto plain = [](DType type, const Shape& shape) {
    return quantize(Random(1).tensor(type, shape), {});
  };
  EXPECT_REFUSED(join({}), "at least one");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f32, {3, 4})), "the same N, got 2 and 3");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f32, {2, 5})), "must agree");
  EXPECT_REFUSED(interleave(plain(f32, {2, 4}), plain(f16, {2, 4})), "must agree");
}

}  // namespace
}  // namespace narrowgauge::test
