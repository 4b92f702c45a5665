#include "support/expect.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Range {
  std::int64_t first = std::numeric_limits<std::int64_t>::max();
  std::int64_t last = 0;

  void include(std::int64_t index) {
    first = std::min(first, index);
    last = std::max(last, index);
  }
};

std::ostream& operator<<(std::ostream& stream, const Range& range) {
  return stream << range.first << ".." << range.last;
}

double smallest_normal(DType type) {
  switch (type) {
    case DType::e2m1:
      return 1;
    case DType::e4m3:
      return 0x1p-6;
    case DType::e5m2:
    case DType::f16:
      return 0x1p-14;
    default:
      return 0x1p-126;
  }
}

}  // namespace

double unit_roundoff(DType type) {
  switch (type) {
    case DType::e8m0:
      return 0x1p-1;
    case DType::e2m1:
      return 0x1p-2;
    case DType::e5m2:
      return 0x1p-3;
    case DType::e4m3:
      return 0x1p-4;
    case DType::bf16:
      return 0x1p-8;
    case DType::f16:
      return 0x1p-11;
    default:
      return 0x1p-24;
  }
}

double rounding_error(DType type, double value) {
  return unit_roundoff(type) * std::max(std::abs(value), smallest_normal(type));
}

testing::AssertionResult all_near(const Tensor& actual, const Tensor& expected,
                                  const Tolerance& tolerance) {
  if (actual.shape() != expected.shape()) {
    return testing::AssertionFailure()
           << concat("the shape is ", actual.shape(), ", not ", expected.shape());
  }
  const std::vector<float> got = values_of(actual);
  const std::vector<float> wanted = values_of(expected);
  const std::int64_t width = columns_of(expected);

  std::int64_t wrong = 0;
  Range rows;
  Range columns;
  double worst_excess = -1;
  std::string worst;
  for (std::int64_t i = 0; i < std::ssize(got); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) {
      continue;
    }
    const Element element = {.row = i / width, .column = i % width, .value = wanted[i]};
    const double error = std::abs(got[i] - element.value);
    const double allowed = tolerance(element);
    if (std::isfinite(error) && error <= allowed) {
      continue;
    }
    ++wrong;
    rows.include(element.row);
    columns.include(element.column);
    const double excess = std::isnan(error / allowed) ? kInfinity : error / allowed;
    if (excess > worst_excess) {
      worst_excess = excess;
      worst = concat("[", element.row, ", ", element.column, "] is ", got[i], ", not ", wanted[i],
                     ": off by ", error, " with ", allowed, " allowed");
    }
  }
  if (wrong == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << concat(wrong, " of ", got.size(), " are wrong, in rows ",
                                               rows, " and columns ", columns, "; worst: ", worst);
}

testing::AssertionResult all_equal(const Tensor& actual, const Tensor& expected) {
  return all_near(actual, expected, [](const Element& /*expected*/) { return 0.0; });
}

testing::AssertionResult refuses(const std::function<void()>& call, std::string_view text) {
  try {
    call();
  } catch (const InvalidArgument& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace narrowgauge::test
