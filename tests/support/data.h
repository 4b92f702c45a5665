#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "formats/weight_spec.h"

// Making and reading host tensors.
namespace narrowgauge::test {

/// `values`, in row-major order, rounded to `dtype`.
[[nodiscard]] Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<float>& values);

/// The elements of a host tensor, in row-major order.
[[nodiscard]] std::vector<float> values_of(const Tensor& tensor);

/// The same numbers with every standard library, which its distributions do not promise.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  [[nodiscard]] std::int32_t below(std::int64_t limit);
  [[nodiscard]] std::vector<std::int32_t> indices(std::int64_t count, std::int64_t limit);
  [[nodiscard]] std::vector<std::int32_t> permutation(std::int64_t count);
  [[nodiscard]] float uniform(float low, float high);

  /// Bell-shaped around 0, with a deviation of 1, and never beyond `kBellLimit`.
  [[nodiscard]] float bell();
  static constexpr float kBellLimit = 3.5F;

  [[nodiscard]] std::vector<float> bells(std::int64_t count, float deviation = 1);
  [[nodiscard]] Tensor tensor(DType dtype, const Shape& shape, float deviation = 1);

  /// Rows of unlike magnitude, so that one row's statistics do not suit another. `mean` is in
  /// deviations.
  [[nodiscard]] std::vector<float> activations(std::int64_t rows, std::int64_t columns,
                                               float mean = 0);

  /// Codes over the whole range of their type, NaN aside. For 4 bits and an odd number of columns,
  /// the unused nibble of each row is random too.
  [[nodiscard]] Tensor codes(DType element, const Shape& shape);

  /// Codes over their whole range, under unlike scales of both signs. Its values are about
  /// `magnitude / sqrt(K)`, so that a product with values near 1 is near `magnitude`.
  [[nodiscard]] QuantizedWeight weight(const WeightSpec& spec, float magnitude = 1);

 private:
  /// Of either sign, and within a factor of two.
  [[nodiscard]] float near(float magnitude);

  std::mt19937_64 engine_;
};

}  // namespace narrowgauge::test
