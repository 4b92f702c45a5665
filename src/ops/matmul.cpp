#include "ops/matmul.h"

namespace narrowgauge {

Prologue::Problem Matmul::Problem::prologue() const {
  return {.rows = rows,
          .columns = weight.k,
          .input = input,
          .norm = norm,
          .quantization = weight.scheme.activations};
}

Matmul::Problem Matmul::Problem::after_prologue() const {
  return {.rows = {.count = rows.count},
          .weight = weight,
          .input = operand(),
          .input_expanded = has_token_scales() && is_float(operand()),
          .input_aligned = true,
          .epilogue = epilogue,
          .output = output,
          .math = math};
}

}  // namespace narrowgauge
