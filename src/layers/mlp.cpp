#include "layers/mlp.h"

#include <utility>

#include "core/check.h"

namespace narrowgauge {

Mlp::Mlp(FusedProjection up, ResidualProjection down) : up_(std::move(up)), down_(std::move(down)) {
  const std::int64_t inner_size = up_.output_columns();
  require(down_.input_columns() == inner_size && down_.output_columns() == up_.input_columns(),
          "mlp: up takes ", up_.input_columns(), " features to ", inner_size,
          ", so down must do the reverse, but takes ", down_.input_columns(), " to ",
          down_.output_columns());
}

Matrix Mlp::expand(Context& context, const Activations& hidden) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  const std::int64_t row_bytes = aligned_row_bytes(hidden.dtype, down_.input_columns());
  const Matrix inner = {context.impl().scratch(Scratch::layer, hidden.rows * row_bytes), row_bytes};

  up_.forward(context, call, {.input = hidden.values, .output = inner});
  return inner;
}

void Mlp::forward(Context& context, const Activations& hidden) const {
  down_.forward(context, expand(context, hidden), hidden);
}

void Mlp::observe(Context& context, const Activations& hidden, const Observer& observer) const {
  observer(Tap::input, hidden);
  observer(Tap::inner, {expand(context, hidden), hidden.rows, hidden.dtype});
}

void Mlp::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  const CallShape call = dense_call(rows, dtype);
  preparation.reserve(Scratch::layer, rows * aligned_row_bytes(dtype, down_.input_columns()));
  up_.prepare(preparation, call);
  down_.prepare(preparation, rows, dtype);
}

}  // namespace narrowgauge
