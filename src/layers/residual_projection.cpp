#include "layers/residual_projection.h"

#include <utility>

#include "formats/numbers.h"

namespace narrowgauge {

ResidualProjection::ResidualProjection(AdaptedProjection projection,
                                       const std::optional<NormWeights>& norm)
    : projection_(std::move(projection)) {
  if (norm) {
    norm_ = {.norm = norm->norm,
             .weight =
                 upload(convert(norm->weight, norm->norm.parameters), projection_.base().device())};
  }
}

ResidualProjection ResidualProjection::clone() const {
  ResidualProjection copy = *this;
  copy.projection_ = projection_.clone();
  return copy;
}

Prologue::Problem ResidualProjection::sum_problem(std::int64_t rows, DType dtype) const {
  return {.rows = {.count = rows},
          .columns = output_columns(),
          .input = dtype,
          .norm = norm_ ? std::optional(norm_->norm) : std::nullopt,
          .residual = !norm_,
          .adds_after_norm = norm_.has_value()};
}

std::int64_t ResidualProjection::scratch_bytes(std::int64_t rows, DType dtype) const {
  // Without a norm, the pass writes the sum twice: over the residual, and to an output of its own.
  return (norm_ ? 1 : 2) * rows * aligned_row_bytes(dtype, output_columns());
}

void ResidualProjection::forward(Context& context, const Matrix& input,
                                 const Activations& hidden) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  if (adds_in_product()) {
    projection_.forward(context, call,
                        {.input = input, .residual = hidden.values, .output = hidden.values});
    return;
  }
  const Matrix product = {
      context.impl().scratch(Scratch::parts, scratch_bytes(hidden.rows, hidden.dtype)),
      aligned_row_bytes(hidden.dtype, output_columns())};
  projection_.forward(context, call, {.input = input, .output = product});

  Prologue::Operands sum = {.input = {.values = product, .residual = hidden.values},
                            .output = hidden.values};
  if (norm_) {
    sum.input.norm_weight = norm_->weight.data();
  } else {
    sum.residual_sum = hidden.values;
    sum.output = {product.row(hidden.rows), product.row_bytes};
  }
  run<Prologue>(context, sum_problem(hidden.rows, hidden.dtype), sum);
}

void ResidualProjection::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  projection_.prepare(preparation, dense_call(rows, dtype));
  if (!adds_in_product()) {
    preparation.reserve(Scratch::parts, scratch_bytes(rows, dtype));
    preparation.add<Prologue>(sum_problem(rows, dtype));
  }
}

}  // namespace narrowgauge
