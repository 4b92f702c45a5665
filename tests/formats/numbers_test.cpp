#include "formats/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/block_scales.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct FloatFormat {
  DType type;
  int mantissa_bits;
  int bias;
  int largest_code;

  /// From the definition of a binary float.
  [[nodiscard]] double value_of(int code) const {
    const int exponent = code >> mantissa_bits;
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

constexpr std::array kFormats = {FloatFormat{f16, 10, 15, 0x7BFF},
                                 FloatFormat{bf16, 7, 127, 0x7F7F}, FloatFormat{e4m3, 3, 7, 0x7E},
                                 FloatFormat{e5m2, 2, 15, 0x7B}, FloatFormat{e2m1, 1, 1, 7}};

float decode(DType type, int code) {
  const std::array bytes = {static_cast<std::byte>(code), static_cast<std::byte>(code >> 8)};
  return load_number(bytes.data(), type, 0);
}

TEST(Numbers, EveryFloatCodeHasItsDefinedValue) {
  for (const FloatFormat& format : kFormats) {
    const int sign = 1 << (bit_width(format.type) - 1);
    for (int code = 0; code <= format.largest_code; ++code) {
      ASSERT_EQ(decode(format.type, code), format.value_of(code)) << name_of(format.type) << code;
      ASSERT_EQ(decode(format.type, sign | code), -format.value_of(code));
    }
    EXPECT_TRUE(std::signbit(decode(format.type, sign)));
    EXPECT_EQ(std::isnan(decode(format.type, sign - 1)), format.type != e2m1);
  }
}

TEST(Numbers, FloatsRoundToNearestEvenBetweenEveryPairOfNeighbours) {
  for (const FloatFormat& format : kFormats) {
    Values inputs;
    Values expected;
    for (int code = 0; code < format.largest_code; ++code) {
      const auto low = static_cast<float>(format.value_of(code));
      const auto high = static_cast<float>(format.value_of(code + 1));
      const float middle = low + (high - low) / 2;
      const float even = code % 2 == 0 ? low : high;
      inputs.insert(inputs.end(), {low, std::nextafter(middle, low), middle, -middle,
                                   std::nextafter(middle, high)});
      expected.insert(expected.end(), {low, low, even, -even, high});
    }
    const Shape shape = {std::ssize(inputs)};
    EXPECT_TRUE(all_equal(tensor_of(format.type, shape, inputs), tensor_of(f32, shape, expected)))
        << name_of(format.type);
  }
}

TEST(Numbers, HalvesOverflowAndFp8Saturates) {
  EXPECT_EQ(round_to(f16, 65519), 65504);
  EXPECT_EQ(round_to(f16, 65520), kInfinity);
  EXPECT_EQ(round_to(f16, -1e30F), -kInfinity);
  EXPECT_EQ(round_to(bf16, std::numeric_limits<float>::max()), kInfinity);
  EXPECT_EQ(
      values_of(tensor_of(e4m3, {8}, {17, 19, 0.3F, 0x1p-10F, 0x1.8p-10F, 464, 465, -kInfinity})),
      Values({16, 20, 0.3125F, 0, 0x1p-9F, 448, 448, -448}));
  for (const FloatFormat& format : kFormats) {
    for (const float nan : {kNan, -kNan, std::numeric_limits<float>::signaling_NaN()}) {
      EXPECT_EQ(std::isnan(round_to(format.type, nan)), format.type != e2m1);
    }
  }
}

TEST(Numbers, E5m2SaturatesButDecodesInfinity) {
  EXPECT_EQ(values_of(tensor_of(e5m2, {4}, {61440, -kInfinity, 0x1p-17F, 0x1.8p-17F})),
            Values({57344, -57344, 0, 0x1p-16F}));
  EXPECT_EQ(decode(e5m2, 0xFC), -kInfinity);
  EXPECT_TRUE(std::isnan(decode(e5m2, 0x7D)));
}

TEST(Numbers, E2m1TiesGoToEvenAndNanToZero) {
  EXPECT_EQ(
      values_of(tensor_of(e2m1, {9}, {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5, 7, -kInfinity})),
      Values({0, 1, 1, 2, 2, 4, 4, 6, -6}));
  const Tensor codes = tensor_of(e2m1, {3}, {0.5F, -6, -kNan});
  EXPECT_EQ(bytes_in(codes)[0], std::byte{0xF1});
  EXPECT_EQ(bytes_in(codes)[1], std::byte{0});
}

TEST(Numbers, EveryE8m0ByteIsItsPowerOfTwo) {
  for (int byte = 0; byte < 255; ++byte) {
    const float power = std::ldexp(1.0F, byte - 127);
    ASSERT_EQ(decode(e8m0, byte), power);
    ASSERT_EQ(round_to(e8m0, power), power);
    ASSERT_EQ(round_to(e8m0, power * 1.49F), power);
    ASSERT_EQ(round_to(e8m0, power * 0.76F), power);
  }
  EXPECT_TRUE(std::isnan(decode(e8m0, 255)));
  EXPECT_TRUE(std::isnan(round_to(e8m0, kNan)));
  EXPECT_EQ(values_of(tensor_of(e8m0, {2}, {0, kInfinity})), Values({0x1p-127F, 0x1p127F}));
}

TEST(MxScales, FollowEachRule) {
  const auto bytes = [](ScaleRule rule) {
    return std::vector<int>{mx_scale_byte(6, e2m1, rule),   mx_scale_byte(6.5F, e2m1, rule),
                            mx_scale_byte(7, e2m1, rule),   mx_scale_byte(448, e4m3, rule),
                            mx_scale_byte(480, e4m3, rule), mx_scale_byte(0, e2m1, rule),
                            mx_scale_byte(kNan, e2m1, rule)};
  };
  EXPECT_EQ(bytes(ScaleRule::floor), std::vector({127, 127, 127, 127, 127, 0, 255}));
  EXPECT_EQ(bytes(ScaleRule::ratio_ceil), std::vector({127, 128, 128, 127, 128, 0, 255}));
  EXPECT_EQ(bytes(ScaleRule::rounded), std::vector({127, 127, 128, 128, 128, 0, 255}));
  EXPECT_EQ(bytes(ScaleRule::ceil), std::vector({128, 128, 128, 128, 128, 0, 255}));
}

TEST(MxScales, AgreeWithLogarithmsAroundEveryThreshold) {
  Values amaxes;
  for (int exponent = -149; exponent < 128; ++exponent) {
    for (const float significand : {1.0F, 1.5F, 1.75F}) {
      const float amax = std::ldexp(significand, exponent);
      amaxes.insert(amaxes.end(),
                    {std::nextafter(amax, 0.0F), amax, std::nextafter(amax, kInfinity)});
    }
  }
  for (const auto& [element, largest] : {std::pair(e2m1, 6.0), {e4m3, 448.0}, {e5m2, 57344.0}}) {
    const double emax = std::floor(std::log2(largest));
    for (const float amax : amaxes) {
      const double log = std::log2(double{amax});
      const double carry = amax / std::exp2(std::floor(log)) >= 1.75 ? 1 : 0;
      for (const auto& [rule, exponent] :
           {std::pair(ScaleRule::floor, std::floor(log) - emax),
            {ScaleRule::ratio_ceil, std::ceil(std::log2(amax / largest))},
            {ScaleRule::rounded, std::floor(log) - emax + carry},
            {ScaleRule::ceil, std::ceil(log) - emax}}) {
        ASSERT_EQ(mx_scale_byte(amax, element, rule), std::clamp(exponent + 127, 0.0, 254.0))
            << amax;
      }
    }
  }
}

TEST(Numbers, IntegersRoundToEvenSaturateAndTakeNanToZero) {
  const Values inputs = {0.5F, 1.5F, -2.5F, 6.6F, 7.5F, 300, -300, kInfinity, -kInfinity, kNan};
  EXPECT_EQ(values_of(tensor_of(i4, {10}, inputs)), Values({0, 2, -2, 7, 7, 7, -8, 7, -8, 0}));
  EXPECT_EQ(values_of(tensor_of(i8, {10}, inputs)),
            Values({0, 2, -2, 7, 8, 127, -128, 127, -128, 0}));
  EXPECT_EQ(values_of(tensor_of(u8, {10}, inputs)), Values({0, 2, 0, 7, 8, 255, 0, 255, 0, 0}));
  EXPECT_EQ(values_of(tensor_of(i32, {10}, inputs)),
            Values({0, 2, -2, 7, 8, 300, -300, 0x1p31F, -0x1p31F, 0}));
}

TEST(Numbers, Int4IsLowNibbleFirst) {
  const Tensor codes = tensor_of(i4, {3}, {1, -8, -1});
  const std::span<std::byte> bytes = bytes_in(codes);
  EXPECT_EQ(bytes[0], std::byte{0x81});
  EXPECT_EQ(bytes[1], std::byte{0x0F});
  store_number(bytes.data(), i4, 0, -3);
  store_number(bytes.data(), i4, 3, 5);
  EXPECT_EQ(bytes[0], std::byte{0x8D});
  EXPECT_EQ(bytes[1], std::byte{0x5F});
  EXPECT_EQ(load_number(bytes.data(), i4, 1), -8);
}

TEST(Convert, ReadsTransposedViewsOfEveryWidth) {
  for (const DType type : {i4, i8, bf16, f32, i64}) {
    const Tensor tensor = Random(1).tensor(type, {2, 37, 1100}, 3);
    const Values before = values_of(tensor);
    const Tensor transposed = convert(tensor.transposed(), type);
    ASSERT_TRUE(is_dense(transposed));
    const Values after = values_of(transposed);
    for (std::int64_t i = 0; i < tensor.elements(); ++i) {
      const std::int64_t row = i / 1100;
      ASSERT_EQ(after[(row / 37 * 1100 + i % 1100) * 37 + row % 37], before[i]) << name_of(type);
    }
  }
}

TEST(Convert, ReadsUnalignedReversedAndBroadcastViews) {
  std::array<std::byte, 9> memory = {};
  store_numbers(memory.data() + 1, f16, Values{1, 2, 3, 4});
  EXPECT_EQ(values_of(Tensor::view(memory.data() + 7, f16, {4}, {.strides = {-1}})),
            Values({4, 3, 2, 1}));
  EXPECT_EQ(values_of(Tensor::view(memory.data() + 1, f16, {2, 2}, {.strides = {0, 1}})),
            Values({1, 2, 1, 2}));
  EXPECT_EQ(values_of(Tensor::view(memory.data() + 3, f16, {})), Values({2}));
}

TEST(Convert, CopiesBitsWhenTheTypeStays) {
  const std::int64_t beyond_fp32 = (std::int64_t{1} << 40) + 1;
  const Tensor copy = convert(Tensor::view(&beyond_fp32, i64, {1}), i64);
  EXPECT_NE(copy.data(), &beyond_fp32);
  EXPECT_EQ(*static_cast<const std::int64_t*>(copy.data()), beyond_fp32);
}

}  // namespace
}  // namespace narrowgauge::test
