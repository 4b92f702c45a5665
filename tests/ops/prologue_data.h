#pragma once

#include <cstdint>
#include <vector>

#include "ops/trial.h"
#include "support/data.h"

namespace narrowgauge::test {

/// What each row is made from. Those that are needed and left empty are drawn at random.
struct RowOrigins {
  std::vector<std::int32_t> sources = {};
  std::vector<std::int32_t> experts = {};
};

/// What a prologue reads, whether it runs alone or within a product.
class PrologueData {
 public:
  /// The order of `run`'s results, all matrices. Those that a problem lacks are empty.
  enum Result : std::uint8_t {
    kRows,
    kScales,
    kZeros,
    kOuterScales,
    kSums,
    kResidualSum,
    kLargest
  };

  /// The shape that `values` must have. A gather picks among more rows than it yields.
  [[nodiscard]] static Shape source_shape(const Prologue::Problem& problem);

  PrologueData(const Prologue::Problem& problem, const std::vector<float>& values,
               const PrologueVariation& variation, RowOrigins origins = {});

  [[nodiscard]] Input place(Rig& rig, Spacing spacing) const;
  [[nodiscard]] Outputs run(Rig& rig, Spacing input, Spacing output) const;

  /// The same, from the reference.
  [[nodiscard]] Outputs expected() const;

  /// The rows as they are about to be quantized.
  [[nodiscard]] Tensor unquantized() const;

 private:
  void draw_origins(Random& random);
  void draw_column_maps(Random& random);

  Prologue::Problem problem_;
  PrologueVariation variation_;
  Tensor values_;
  std::optional<Tensor> residual_;
  std::optional<Tensor> norm_weight_;
  std::optional<Tensor> norm_bias_;
  RowOrigins origins_;
  std::vector<std::int32_t> order_;
  std::vector<float> multipliers_;
  /// One for each expert, or just one.
  std::vector<float> given_;
};

/// A number that suits values of up to about 10, so that a few of `Random::activations` saturate.
[[nodiscard]] float given_for(const Quantization& quantization, Scaling scaling);

/// Of one row of a matrix.
struct RowSize {
  double euclidean = 0;
  double largest = 0;
};

[[nodiscard]] std::vector<RowSize> row_sizes(const Tensor& matrix);

}  // namespace narrowgauge::test
