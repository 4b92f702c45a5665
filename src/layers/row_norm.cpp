#include "layers/row_norm.h"

#include "layers/arguments.h"
#include "layers/parameters.h"

namespace narrowgauge {

RowNorm::RowNorm(const Description& description, std::string_view what, Device device)
    : norm_(description.norm),
      columns_(description.columns),
      tensors_(upload(description.tensors, what, {columns_}, device)) {
  check_epsilon(norm_.epsilon, what);
}

void RowNorm::forward(Context& context, const Activations& input, const Matrix& output) const {
  run<Prologue>(context, problem(input.rows, input.dtype),
                {.input = {.values = input.values,
                           .norm_weight = data_of<float>(tensors_.weight),
                           .norm_bias = data_of<float>(tensors_.bias)},
                 .output = output});
}

void RowNorm::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  for (std::int64_t count = 1; count <= rows; ++count) {
    preparation.add<Prologue>(problem(count, dtype));
  }
}

Prologue::Problem RowNorm::problem(std::int64_t rows, DType dtype) const {
  return {.rows = {.count = rows}, .columns = columns_, .input = dtype, .norm = norm_};
}

}  // namespace narrowgauge
