#include "backends/reference/layout.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/blocks.h"

namespace narrowgauge::reference {
namespace {

/// Of each part, in order.
std::array<std::int64_t, 4> row_bytes_of(const WeightSpec& spec) {
  const std::int64_t codes = bytes_of(spec.element, spec.k);
  if (!spec.scheme.weights) {
    return {codes, 0, 0, 0};
  }
  const Quantization& format = *spec.scheme.weights;
  const std::int64_t groups = scale_shape(spec)[1];
  const std::optional<DType> zero_type = zero_type_of(format);
  return {codes, bytes_of(format.scale_type, groups), zero_type ? bytes_of(*zero_type, groups) : 0,
          bytes_of(DType::f32, format.outer_block ? 1 : 0)};
}

/// Calls `copy(row of a tensor, its packed row, bytes)` for all rows of all parts.
template <class Copy>
void for_each_row(const WeightTensors& tensors, const PlainLayout::Parts& parts, Copy copy) {
  const auto visit = [&](const std::optional<Tensor>& tensor, const Matrix& packed) {
    if (!tensor) {
      return;
    }
    const Matrix rows = as_matrix(*tensor, "a weight");
    for (std::int64_t row = 0; row < rows_of(*tensor); ++row) {
      copy(rows.row(row), packed.row(row), packed.row_bytes);
    }
  };
  visit(tensors.codes, parts.codes);
  visit(tensors.scales, parts.scales);
  visit(tensors.zeros, parts.zeros);
  visit(tensors.outer_scales, parts.outer_scales);
}

}  // namespace

PlainLayout::Parts PlainLayout::parts_of(const WeightSpec& spec, const std::byte* packed) {
  const auto [codes, scales, zeros, outer_scales] = row_bytes_of(spec);
  Parts parts;
  parts.codes = {.data = const_cast<std::byte*>(packed), .row_bytes = codes};
  parts.scales = {.data = parts.codes.row(spec.n), .row_bytes = scales};
  parts.zeros = {.data = parts.scales.row(spec.n), .row_bytes = zeros};
  parts.outer_scales = {.data = parts.zeros.row(spec.n), .row_bytes = outer_scales};
  return parts;
}

std::int64_t PlainLayout::packed_bytes(const WeightSpec& spec) const {
  const std::array row_bytes = row_bytes_of(spec);
  return spec.n * std::reduce(row_bytes.begin(), row_bytes.end());
}

void PlainLayout::pack(const QuantizedWeight& weight, std::span<std::byte> packed) const {
  for_each_row(weight.tensors(), parts_of(spec_of(weight), packed.data()),
               [](const std::byte* row, std::byte* packed_row, std::int64_t bytes) {
                 std::copy_n(row, bytes, packed_row);
               });
}

QuantizedWeight PlainLayout::unpack(const WeightSpec& spec,
                                    std::span<const std::byte> packed) const {
  const WeightTensors tensors = allocate_tensors(spec);
  for_each_row(tensors, parts_of(spec, packed.data()),
               [](std::byte* row, const std::byte* packed_row, std::int64_t bytes) {
                 std::copy_n(packed_row, bytes, row);
               });
  return {spec.scheme, tensors};
}

}  // namespace narrowgauge::reference
