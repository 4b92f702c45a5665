#include "checkpoint/stored_weight.h"

#include <algorithm>
#include <string_view>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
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
  WeightDraft draft(weight);
  draft.select_rows(index_range(first, count, weight.out_features()));
  return draft.finish();
}

void evict_if_within(const MappedFile& file, const Tensor& rows) {
  const std::string_view bytes(static_cast<const char*>(rows.data()),
                               dense_bytes(rows.dtype(), rows.shape()));
  const std::less_equal<> precedes;
  if (precedes(file.contents().begin(), bytes.begin()) &&
      precedes(bytes.end(), file.contents().end())) {
    file.evict(bytes);
  }
}

}  // namespace

QuantizedWeight StoredWeight::read() const {
  WeightTensors values = {.codes = codes(),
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
  try {
    return {spec.scheme, values};
  } catch (const InvalidArgument& error) {
    throw CheckpointError(concat(location, ": ", error.what()));
  }
}

std::int64_t StoredWeight::band_rows() const {
  return ceil_div(kBandElements, spec.k);
}

void StoredWeight::for_each_band(std::int64_t rows,
                                 const std::function<void(const QuantizedWeight&)>& visit) const {
  const QuantizedWeight whole = read();
  for (std::int64_t first = 0; first < spec.n; first += rows) {
    const std::int64_t count = std::min(rows, spec.n - first);
    visit(rows_in(whole, first, count));
    if (file) {
      evict_if_within(*file, whole.codes().slice(0, first, first + count));
    }
  }
}

Tensor plain_values(const QuantizedWeight& weight) {
  Tensor values = dequantize(weight);
  if (const std::optional<Tensor>& multipliers = weight.tensors().input_multipliers) {
    const std::vector<float> factors = load_row(*multipliers, 0);
    const Matrix matrix = as_matrix(values, "a weight");
    parallel_for({.items = weight.out_features(), .item_cost = weight.in_features()},
                 [&](std::int64_t index) {
                   auto* row = matrix.row<float>(index);
                   std::transform(factors.begin(), factors.end(), row, row, std::multiplies());
                 });
  }
  return values;
}

}  // namespace narrowgauge
