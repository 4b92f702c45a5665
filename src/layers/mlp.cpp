#include "layers/mlp.h"

#include <utility>

#include "core/check.h"

namespace narrowgauge {

Mlp::Mlp(FusedProjection up, Projection down) : up_(std::move(up)), down_(std::move(down)) {
  const std::int64_t inner_size = up_.output_columns();
  require(down_.spec().k == inner_size && down_.spec().n == up_.input_columns(), "mlp: up takes ",
          up_.input_columns(), " features to ", inner_size,
          ", so down must do the reverse, but takes ", down_.spec().k, " to ", down_.spec().n);
}

void Mlp::forward(Context& context, const Activations& hidden) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  const std::int64_t row_bytes = aligned_row_bytes(hidden.dtype, down_.spec().k);
  const Matrix inner = {context.impl().scratch(Scratch::layer, hidden.rows * row_bytes), row_bytes};

  up_.forward(context, call, {.input = hidden.values, .output = inner});
  down_.forward(context, call,
                {.input = inner, .residual = hidden.values, .output = hidden.values});
}

void Mlp::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  const CallShape call = dense_call(rows, dtype);
  preparation.reserve(Scratch::layer, rows * aligned_row_bytes(dtype, down_.spec().k));
  up_.prepare(preparation, call);
  preparation.add<Matmul>(down_.problem(call));
}

}  // namespace narrowgauge
