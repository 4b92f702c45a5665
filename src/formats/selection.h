#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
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

/// Where each index below `count` is found in `indices`, which hold each of them once.
[[nodiscard]] Indices inverse_of(const Indices& indices, std::int64_t count);

/// From and to a dense i32 vector.
[[nodiscard]] Indices indices_in(const Tensor& vector);
[[nodiscard]] Tensor index_tensor(const Indices& indices);

/// Throws, naming the operation, unless a tensor is on the host and has at least so many axes.
void require_host_axes(const Tensor& tensor, int axes, std::string_view operation);

[[nodiscard]] Tensor zero_filled(DType type, const Shape& shape);

/// The tensor itself if its rows are contiguous and its elements aligned, or else a dense copy.
[[nodiscard]] Tensor with_plain_rows(const Tensor& tensor);

/// The memory of a dense tensor under another shape, and perhaps as another type.
[[nodiscard]] Tensor reshaped(const Tensor& dense, const Shape& shape,
                              std::optional<DType> type = {});

/// One plain row, widened to fp32.
[[nodiscard]] std::vector<float> load_row(const Tensor& tensor, std::int64_t row);
void store_row(const Tensor& tensor, std::int64_t row, std::span<const float> values);

/// `[rows.size(), columns]`.
[[nodiscard]] Tensor take_rows(const Tensor& tensor, const Indices& rows, float padding = 0);

/// `[..., columns.size()]`.
[[nodiscard]] Tensor take_columns(const Tensor& tensor, const Indices& columns, float padding = 0);

}  // namespace narrowgauge
