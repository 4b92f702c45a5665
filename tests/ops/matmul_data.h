#pragma once

#include <optional>
#include <vector>

#include "ops/prologue_data.h"

namespace narrowgauge::test {

/// The activations of a product: floats for its prologue, or what such a prologue would yield.
class MatmulInput {
 public:
  explicit MatmulInput(const MatmulCase& entry);

  /// Sets `input` and `input_scales`.
  void place(Rig& rig, Matmul::Operands& operands) const;

  /// Of the values that the rows stand for.
  [[nodiscard]] std::vector<RowSize> sizes() const;

 private:
  [[nodiscard]] std::int64_t term_index(std::int64_t token, std::int64_t group) const {
    return token * strides_.token_stride + group * strides_.group_stride;
  }

  void make_codes();
  void make_terms();

  const MatmulCase& case_;
  std::optional<PrologueData> floats_;
  std::optional<Tensor> codes_;
  std::vector<float> scales_;
  std::vector<std::int32_t> zeros_;
  std::vector<float> sums_;
  TokenScales strides_;
};

[[nodiscard]] QuantizedWeight weight_for(const MatmulCase& entry);

}  // namespace narrowgauge::test
