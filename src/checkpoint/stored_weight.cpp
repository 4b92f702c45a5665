#include "checkpoint/stored_weight.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kBandElements = std::int64_t{1} << 22;

std::optional<Tensor> read_if_any(const LazyTensor& tensor) {
  return tensor ? std::optional(tensor()) : std::nullopt;
}

QuantizedWeight rows_in(const QuantizedWeight& weight, std::int64_t first, std::int64_t count) {
  if (!weight.scheme().weights) {
    return {{}, {.codes = weight.codes().slice(0, first, first + count)}};
  }
  return with_rows(weight, index_range(first, count, weight.out_features()));
}

/// NVFP4's producers multiply the two scales first, which rounds otherwise than a product does.
void fold_outer_scale(WeightDraft& weight, std::optional<float> divisor) {
  Quantization& format = weight.scheme.weights.value();
  const float outer = load_row(weight.tensors.outer_scales.value(), 0).front();
  const Tensor scales = convert(weight.tensors.scales.value(), DType::f32);
  for (float& scale : std::span(static_cast<float*>(scales.data()), scales.elements())) {
    scale = divisor ? scale / *divisor : scale * outer;
  }
  weight.tensors.scales = scales;
  format.scale_type = DType::f32;
  format.outer_block.reset();
}

}  // namespace

QuantizedWeight StoredWeight::read() const {
  return read_part(WeightPart::whole(spec));
}

QuantizedWeight StoredWeight::read_part(const WeightPart& part) const {
  WeightTensors values = {.codes = unpack(codes(), part),
                          .scales = read_if_any(scales),
                          .zeros = read_if_any(zeros),
                          .outer_scales = read_if_any(outer_scales),
                          .input_scale = input.scale,
                          .input_zero_point = input.zero_point};
  if (!input.groups.empty()) {
    values.groups = index_tensor(input.groups);
  }
  if (!input.multipliers.empty()) {
    values.input_multipliers =
        convert(Tensor::view(input.multipliers.data(), DType::f32, {spec.k}), DType::f32);
  }
  return blaming(*this, [&] { return part_of(spec, values, part); });
}

std::int64_t StoredWeight::band_rows() const {
  return ceil_div(kBandElements, spec.k);
}

void StoredWeight::for_each_band(std::int64_t rows,
                                 const std::function<void(const QuantizedWeight&)>& visit,
                                 const std::optional<WeightPart>& part) const {
  const QuantizedWeight whole = read_part(part.value_or(WeightPart::whole(spec)));
  for (std::int64_t first = 0; first < whole.out_features(); first += rows) {
    const std::int64_t count = std::min(rows, whole.out_features() - first);
    visit(rows_in(whole, first, count));
    release(whole.codes().slice(0, first, first + count));
  }
}

void StoredWeight::release(const Tensor& rows) const {
  const std::string_view bytes(static_cast<const char*>(rows.data()),
                               dense_bytes(rows.dtype(), rows.shape()));
  const std::less_equal<> precedes;
  if (file && precedes(file->contents().begin(), bytes.begin()) &&
      precedes(bytes.end(), file->contents().end())) {
    file->evict(bytes);
  }
}

Tensor StoredWeight::plain_values(const QuantizedWeight& rows) const {
  WeightDraft draft(rows);
  const Quantization& format = draft.scheme.weights.value();
  if (format.outer_block == kPerTensor) {
    fold_outer_scale(draft, outer_divisor);
  }
  const RowDecoder decoder(format, draft.tensors);
  const std::optional<Tensor>& factors = draft.tensors.input_multipliers;
  const std::vector<float> multipliers = factors ? load_row(*factors, 0) : std::vector<float>();
  Tensor result = Tensor::allocate(DType::f32, rows.codes().shape());
  parallel_for({.items = rows.out_features(), .item_cost = spec.k}, [&](std::int64_t row) {
    std::vector<float> values = decoder.values(row);
    std::ranges::transform(multipliers, values, values.begin(), std::multiplies());
    store_row(result, row, values);
  });
  return result;
}

}  // namespace narrowgauge
