#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "narrowgauge/tensor.h"

// Picking rows and columns out of host tensors of any type, bit for bit. Leading axes count as
// rows.
namespace narrowgauge {

/// For each row or column of a result, the one that it copies, or `kPadding`.
using Indices = std::vector<std::int64_t>;
constexpr std::int64_t kPadding = -1;

/// `count` indices from `first` on. Those from `limit` on are padding.
[[nodiscard]] Indices index_range(std::int64_t first, std::int64_t count, std::int64_t limit);

/// From and to a dense i32 vector.
[[nodiscard]] Indices indices_in(const Tensor& vector);
[[nodiscard]] Tensor index_tensor(const Indices& indices);

/// The tensor itself if its rows are contiguous and its elements aligned, or else a dense copy.
[[nodiscard]] Tensor with_plain_rows(const Tensor& tensor);

/// The memory of a dense tensor under another shape.
[[nodiscard]] Tensor reshaped(const Tensor& dense, const Shape& shape);

/// One plain row, widened to fp32.
[[nodiscard]] std::vector<float> load_row(const Tensor& tensor, std::int64_t row);
void store_row(const Tensor& tensor, std::int64_t row, std::span<const float> values);

/// `[rows.size(), columns]`.
[[nodiscard]] Tensor take_rows(const Tensor& tensor, const Indices& rows, float padding = 0);

/// `[..., columns.size()]`.
[[nodiscard]] Tensor take_columns(const Tensor& tensor, const Indices& columns, float padding = 0);

}  // namespace narrowgauge
