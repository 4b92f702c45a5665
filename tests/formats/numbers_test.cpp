#include "formats/numbers.h"

#include <array>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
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
                                 FloatFormat{bf16, 7, 127, 0x7F7F}, FloatFormat{e4m3, 3, 7, 0x7E}};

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
    EXPECT_TRUE(std::isnan(decode(format.type, sign - 1)));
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
    EXPECT_TRUE(std::isnan(round_to(format.type, kNan)));
    EXPECT_TRUE(std::isnan(round_to(format.type, std::numeric_limits<float>::signaling_NaN())));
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
