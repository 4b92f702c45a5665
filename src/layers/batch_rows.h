#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "layers/arguments.h"
#include "narrowgauge/attention_batch.h"

namespace narrowgauge {

/// The last axes of an array: `[columns]`, or with `heads` also `[heads, columns / heads]`.
struct RowShape {
  std::int64_t columns = 0;
  std::optional<std::int64_t> heads = {};

  /// Whether the shape ends in the second way.
  [[nodiscard]] bool splits(const Shape& shape) const;
};

/// Throws unless the shape has such a row for each of the batch's. If those are padded and take
/// several axes, the sequences must come first.
void check_batch_rows(const AttentionBatch& batch, const Shape& shape, std::string_view what,
                      const RowShape& row);

/// Checks the activations of a call, which have a row for each of its batch's, and share a type.
struct BatchRows {
  const AttentionBatch& batch;
  DType dtype = DType::f32;
  Device device;

  [[nodiscard]] CheckedRows input(const Tensor& tensor, std::string_view what,
                                  std::int64_t columns) const {
    check(tensor, what, {.columns = columns});
    return CheckedRows::input(tensor, what, device);
  }

  [[nodiscard]] CheckedRows output(const Tensor& tensor, std::string_view what,
                                   std::int64_t columns) const {
    check(tensor, what, {.columns = columns});
    return CheckedRows::output(tensor, what, device);
  }

  void check(const Tensor& tensor, std::string_view what, const RowShape& row) const;
};

}  // namespace narrowgauge
