#pragma once

#include <cstdint>
#include <vector>

#include "layers/activations.h"

namespace narrowgauge {

/// Rows in which each head's channels begin `head_columns` after those of the head before.
struct HeadRows {
  Matrix rows;
  std::int64_t head_columns = 0;

  [[nodiscard]] Matrix of_head(std::int64_t head, DType dtype) const {
    return from_column(rows, head * head_columns, dtype);
  }

  /// With a row for each head.
  [[nodiscard]] Matrix of_token(std::int64_t token, DType dtype) const {
    return {rows.row(token), bytes_of(dtype, head_columns)};
  }
};

/// A projection for each head, all of one shape and float type. A call is a product for each head
/// or, if there are few tokens, one for each token, whose heads are a stack of experts with a row
/// each.
class HeadProjections {
 public:
  HeadProjections(const PackedWeights::Stack& heads, Device device);

  /// Equal projections in memory of their own.
  [[nodiscard]] HeadProjections clone() const;

  /// `call` is a dense one.
  void forward(Context& context, const CallShape& call, const HeadRows& input,
               const HeadRows& output) const;

  /// Adds exactly this call. A head's channels may begin anywhere.
  void prepare(Preparation& preparation, const CallShape& call) const;

 private:
  explicit HeadProjections(const PackedWeights& weights);

  [[nodiscard]] bool goes_by_token(std::int64_t tokens) const;
  [[nodiscard]] CallShape token_call(CallShape call) const;

  Projection stack_;
  /// Views of the stack.
  std::vector<Projection> heads_;
  /// From 0 to the number of heads, on the device: the ranges of a token's rows.
  Tensor offsets_;
};

}  // namespace narrowgauge
