#include "layers/residual_projection.h"

#include <utility>

#include "formats/numbers.h"

namespace narrowgauge {

ResidualProjection::ResidualProjection(Projection projection,
                                       const std::optional<NormWeights>& norm)
    : projection_(std::move(projection)) {
  if (norm) {
    norm_ = {.norm = norm->norm,
             .weight = upload(convert(norm->weight, norm->norm.parameters), projection_.device())};
  }
}

ResidualProjection ResidualProjection::clone() const {
  ResidualProjection copy = *this;
  copy.projection_ = projection_.clone();
  return copy;
}

Prologue::Problem ResidualProjection::norm_problem(const Norm& norm, std::int64_t rows,
                                                   DType dtype) const {
  return {.rows = {.count = rows},
          .columns = output_columns(),
          .input = dtype,
          .norm = norm,
          .adds_after_norm = true};
}

void ResidualProjection::forward(Context& context, const Matrix& input,
                                 const Activations& hidden) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  if (!norm_) {
    projection_.forward(context, call,
                        {.input = input, .residual = hidden.values, .output = hidden.values});
    return;
  }
  const std::int64_t row_bytes = aligned_row_bytes(hidden.dtype, output_columns());
  const Matrix product = {context.impl().scratch(Scratch::parts, hidden.rows * row_bytes),
                          row_bytes};
  projection_.forward(context, call, {.input = input, .output = product});
  run<Prologue>(
      context, norm_problem(norm_->norm, hidden.rows, hidden.dtype),
      {.input = {.values = product, .norm_weight = norm_->weight.data(), .residual = hidden.values},
       .output = hidden.values});
}

void ResidualProjection::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  preparation.add<Matmul>(projection_.problem(dense_call(rows, dtype)));
  if (norm_) {
    preparation.reserve(Scratch::parts, rows * aligned_row_bytes(dtype, output_columns()));
    preparation.add<Prologue>(norm_problem(norm_->norm, rows, dtype));
  }
}

}  // namespace narrowgauge
