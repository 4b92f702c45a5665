#pragma once

#include <optional>
#include <vector>

#include "ops/prologue_data.h"

namespace narrowgauge::test {

/// Where a product's rows come from, and which weight they meet. Without experts, that is weight 0.
class MatmulRows {
 public:
  explicit MatmulRows(const MatmulCase& entry);

  /// Empty without experts. As `Route` would leave them.
  [[nodiscard]] const RowOrigins& origins() const { return origins_; }

  [[nodiscard]] std::int64_t expert(std::int64_t row) const {
    return starts_.empty() ? 0 : origins_.experts[row];
  }

  [[nodiscard]] bool is_used(std::int64_t row) const {
    return starts_.empty() || (starts_[expert(row)] <= row && row < ends_[expert(row)]);
  }

  /// Those of an input's `count` rows that no expert reads.
  [[nodiscard]] std::vector<std::int64_t> unread_inputs(std::int64_t count) const;

  [[nodiscard]] ExpertRanges place(Rig& rig) const {
    return {.starts = rig.input(starts_), .ends = rig.input(ends_)};
  }

 private:
  RowOrigins origins_;
  std::vector<std::int32_t> starts_;
  std::vector<std::int32_t> ends_;
};

/// The activations of a product: floats for its prologue, or what such a prologue would yield.
class MatmulInput {
 public:
  /// Rows that no expert reads hold NaN, or have NaN for a scale.
  explicit MatmulInput(const MatmulCase& entry);

  [[nodiscard]] const MatmulRows& rows() const { return rows_; }

  /// Sets `input`, `input_scales` and `ranges`.
  void place(Rig& rig, Matmul::Operands& operands) const;

  /// Of the values that the product's rows stand for.
  [[nodiscard]] std::vector<RowSize> sizes() const;

 private:
  [[nodiscard]] std::int64_t term_index(std::int64_t token, std::int64_t group) const {
    return token * token_stride_ + group;
  }

  /// Of the rows that enter the product, before it gathers them.
  [[nodiscard]] std::vector<RowSize> source_sizes() const;

  [[nodiscard]] PrologueData make_floats() const;
  void make_codes();
  void make_terms();

  const MatmulCase& case_;
  MatmulRows rows_;
  /// How many rows enter the product, before it gathers them.
  std::int64_t tokens_;
  std::optional<PrologueData> floats_;
  std::optional<Tensor> codes_;
  std::vector<float> scales_;
  std::vector<std::int32_t> zeros_;
  std::vector<float> sums_;
  std::int64_t token_stride_ = 0;
};

/// One for each expert, or just one.
[[nodiscard]] std::vector<QuantizedWeight> weights_for(const MatmulCase& entry);

}  // namespace narrowgauge::test
