#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string_view>

#include "narrowgauge/error.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge::test {

/// The largest relative error of one rounding to a float type.
[[nodiscard]] double unit_roundoff(DType type);

/// The largest error of rounding `value` to a float type of any width, subnormals included.
[[nodiscard]] double rounding_error(DType type, double value);

/// An element of the expected tensor, seen as a matrix.
struct Element {
  std::int64_t row = 0;
  std::int64_t column = 0;
  double value = 0;
};

using Tolerance = std::function<double(const Element& expected)>;

/// Host tensors of one shape and any types. NaN matches only NaN. A failure gives the number of
/// wrong elements, the rows and columns that they span, and the worst of them.
[[nodiscard]] testing::AssertionResult all_near(const Tensor& actual, const Tensor& expected,
                                                const Tolerance& tolerance);

[[nodiscard]] testing::AssertionResult all_equal(const Tensor& actual, const Tensor& expected);

/// Whether `call` throws an `InvalidArgument` whose message contains `text`.
[[nodiscard]] testing::AssertionResult refuses(const std::function<void()>& call,
                                               std::string_view text);

}  // namespace narrowgauge::test

#define EXPECT_REFUSED(expression, text) \
  EXPECT_TRUE(::narrowgauge::test::refuses([&] { static_cast<void>(expression); }, text))
