#include "layers/latent_expansion.h"

#include <algorithm>
#include <functional>
#include <span>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// Of a dense fp32 tensor, whose leading axes count as one.
std::span<float> row_of(const Tensor& tensor, std::int64_t row) {
  const std::int64_t columns = columns_of(tensor);
  return {static_cast<float*>(tensor.data()) + row * columns, static_cast<std::size_t>(columns)};
}

/// The matrix that an unquantized input meets.
Tensor effective_values(const QuantizedWeight& weight) {
  Tensor values = dequantize(weight);
  if (const std::optional<Tensor>& given = weight.tensors().input_multipliers) {
    const Tensor multipliers = convert(*given, DType::f32);
    for (std::int64_t row = 0; row < weight.out_features(); ++row) {
      const std::span<float> products = row_of(values, row);
      std::ranges::transform(products, row_of(multipliers, 0), products.begin(), std::multiplies());
    }
  }
  return values;
}

}  // namespace

LatentExpansion split_key_value_up(const QuantizedWeight& weight, std::int64_t heads,
                                   std::int64_t key_channels) {
  const std::int64_t rows = weight.out_features();
  require(heads >= 1 && rows % heads == 0, "latent attention: the heads must divide the ", rows,
          " rows of key_value_up, got ", heads);
  const std::int64_t head_rows = rows / heads;
  require(1 <= key_channels && key_channels < head_rows, "latent attention: the ", head_rows,
          " rows that key_value_up has for a head must hold its own key channels and a value, but "
          "there are ",
          key_channels, " such channels");

  const std::int64_t value_size = head_rows - key_channels;
  const std::int64_t rank = weight.in_features();
  const Tensor values = effective_values(weight);
  LatentExpansion parts = {.keys = Tensor::allocate(DType::f32, {heads, key_channels, rank}),
                           .values = Tensor::allocate(DType::f32, {heads, value_size, rank})};
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t head = row / head_rows;
    const std::int64_t channel = row % head_rows;
    const std::span<float> destination =
        channel < key_channels ? row_of(parts.keys, head * key_channels + channel)
                               : row_of(parts.values, head * value_size + channel - key_channels);
    std::ranges::copy(row_of(values, row), destination.begin());
  }
  return parts;
}

QuantizedWeight float_weight(const Tensor& matrix, DType dtype) {
  return {Scheme{}, {.codes = convert(matrix, dtype)}};
}

Tensor matrix_of_head(const Tensor& matrices, std::int64_t head) {
  const Shape& shape = matrices.shape();
  return Tensor::view(row_of(matrices, head * shape[1]).data(), DType::f32, {shape[1], shape[2]});
}

Tensor whole_expansion(const LatentExpansion& expansion, std::int64_t shared_channels) {
  const std::int64_t heads = expansion.keys.shape()[0];
  const std::int64_t own_channels = expansion.keys.shape()[1];
  const std::int64_t rank = columns_of(expansion.keys);
  const std::int64_t rows = heads * (own_channels + shared_channels) + rows_of(expansion.values);
  Tensor whole = Tensor::allocate(DType::f32, {rows, rank + shared_channels});
  std::ranges::fill(bytes_in(whole), std::byte{0});

  std::int64_t row = 0;
  for (std::int64_t head = 0; head < heads; ++head) {
    for (std::int64_t channel = 0; channel < own_channels; ++channel) {
      std::ranges::copy(row_of(expansion.keys, head * own_channels + channel),
                        row_of(whole, row++).begin());
    }
    for (std::int64_t channel = 0; channel < shared_channels; ++channel) {
      row_of(whole, row++)[rank + channel] = 1;
    }
  }
  for (std::int64_t channel = 0; channel < rows_of(expansion.values); ++channel) {
    std::ranges::copy(row_of(expansion.values, channel), row_of(whole, row++).begin());
  }
  return whole;
}

}  // namespace narrowgauge
