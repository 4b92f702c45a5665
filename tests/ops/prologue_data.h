#pragma once

#include <cstdint>
#include <vector>

#include "ops/trial.h"
#include "support/data.h"

namespace narrowgauge::test {

/// What a prologue reads, whether it runs alone or within a product.
class PrologueData {
 public:
  /// The rows that `values` must have. A gather picks among more rows than it yields.
  [[nodiscard]] static std::int64_t source_rows(const Rows& rows) {
    return rows.gathered ? rows.count + 7 : rows.count;
  }

  PrologueData(const Prologue::Problem& problem, const std::vector<float>& values, bool norm_bias);

  [[nodiscard]] Input place(Rig& rig, Spacing spacing) const;

  /// The prologue's rows, followed by their `[rows, 1]` scales if it quantizes.
  [[nodiscard]] Outputs run(Rig& rig, Spacing input, Spacing output) const;

  /// The same, from the reference.
  [[nodiscard]] Outputs expected() const;

 private:
  Prologue::Problem problem_;
  Tensor values_;
  std::vector<std::int32_t> gather_;
  std::vector<float> norm_weight_;
  std::vector<float> norm_bias_;
};

/// Of one row of a matrix.
struct RowSize {
  double euclidean = 0;
  double largest = 0;
};

[[nodiscard]] std::vector<RowSize> row_sizes(const Tensor& matrix);

}  // namespace narrowgauge::test
