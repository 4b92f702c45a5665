#include "bench/norm.h"

#include "bench/timing.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "layers/context_impl.h"
#include "model/random_model.h"
#include "narrowgauge/operations.h"

namespace narrowgauge::bench {
namespace {

struct NormOperands {
  Tensor x;
  NormOptions options;
  QuantizedTensor y;
};

}  // namespace

double time_norm(Context& context, std::int64_t rows, std::int64_t columns, DType dtype) {
  check_size("the input", rows, columns);
  const Tensor values = convert(random_matrix(rows, columns, /*seed=*/1), dtype);
  const Tensor weight = upload(Tensor::view(values.data(), dtype, {columns}), context.device());
  const QuantizedFormat per_token = {.quantization = {.element = DType::e4m3}};

  const auto make = [&] {
    const Tensor sum = touched(context, context.allocate(dtype, values.shape()));
    const QuantizedTensor y = QuantizedTensor::allocate(context, per_token, values.shape());
    touched(context, y.codes);
    touched(context, y.scales);
    return NormOperands{.x = upload(values, context.device()),
                        .options = {.weight = weight,
                                    .residual = upload(values, context.device()),
                                    .residual_sum = sum},
                        .y = y};
  };
  const std::int64_t bytes = 2 * bytes_of(dtype, values.elements());
  Ring<NormOperands> operands(make(), cold_copies(bytes, context.device()),
                              [&](const NormOperands& /*first*/) { return make(); });
  return seconds_per_call(context, operands.size(), [&] {
    const NormOperands& next = operands.next();
    norm(context, next.x, next.y, next.options);
  });
}

}  // namespace narrowgauge::bench
