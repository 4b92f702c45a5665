#include "quantize/probe.h"

#include <memory>

namespace narrowgauge {

Probe::Probe(Context& context, const Description& description)
    : statistics_(context, description.columns, description.detail) {
  if (const std::optional<NormWeights>& norm = description.norm) {
    norm_.emplace(RowNorm::Description{.norm = norm->norm,
                                       .columns = description.columns,
                                       .tensors = {.weight = norm->weight, .bias = norm->bias}},
                  "quantize: a norm", context.device());
  }
}

void Probe::see(const Activations& rows) {
  Context& context = statistics_.context();
  Matrix values = rows.values;
  std::shared_ptr<void> normed;
  if (norm_) {
    const std::int64_t row_bytes = aligned_row_bytes(rows.dtype, statistics_.columns());
    normed = context.impl().lease(rows.rows * row_bytes);
    values = {static_cast<std::byte*>(normed.get()), row_bytes};
    norm_->forward(context, rows, values);
  }
  const std::int64_t stride = values.row_bytes / bytes_of(rows.dtype, 1);
  statistics_.add(Tensor::view(values.data, rows.dtype, {rows.rows, statistics_.columns()},
                               {.device = context.device(), .strides = {stride, 1}}));
}

}  // namespace narrowgauge
