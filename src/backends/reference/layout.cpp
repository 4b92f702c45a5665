#include "backends/reference/layout.h"

#include <algorithm>

namespace narrowgauge::reference {
namespace {

std::int64_t scale_row_bytes(const WeightSpec& spec) {
  return spec.scheme.weights ? bytes_of(spec.scheme.weights->scale_type, scale_shape(spec)[1]) : 0;
}

void pack_rows(const Tensor& tensor, Matrix target) {
  const Matrix source = as_matrix(tensor, "pack");
  for (std::int64_t row = 0; row < rows_of(tensor); ++row) {
    std::copy_n(source.row(row), target.row_bytes, target.row(row));
  }
}

void unpack_rows(Matrix source, const Tensor& tensor) {
  std::copy_n(source.data, rows_of(tensor) * source.row_bytes,
              static_cast<std::byte*>(tensor.data()));
}

}  // namespace

PlainLayout::Parts PlainLayout::parts_of(const WeightSpec& spec, const std::byte* packed) {
  const Matrix codes = {.data = const_cast<std::byte*>(packed),
                        .row_bytes = bytes_of(spec.element, spec.k)};
  return {.codes = codes,
          .scales = {.data = codes.row(spec.n), .row_bytes = scale_row_bytes(spec)}};
}

std::int64_t PlainLayout::packed_bytes(const WeightSpec& spec) const {
  return spec.n * (bytes_of(spec.element, spec.k) + scale_row_bytes(spec));
}

void PlainLayout::pack(const QuantizedWeight& weight, std::span<std::byte> packed) const {
  const Parts parts = parts_of(spec_of(weight), packed.data());
  pack_rows(weight.codes(), parts.codes);
  if (const std::optional<Tensor>& scales = weight.scales()) {
    pack_rows(*scales, parts.scales);
  }
}

QuantizedWeight PlainLayout::unpack(const WeightSpec& spec,
                                    std::span<const std::byte> packed) const {
  const Parts parts = parts_of(spec, packed.data());
  const WeightTensors tensors = allocate_tensors(spec);
  unpack_rows(parts.codes, tensors.codes);
  if (tensors.scales) {
    unpack_rows(parts.scales, *tensors.scales);
  }
  return {spec.scheme, tensors};
}

}  // namespace narrowgauge::reference
