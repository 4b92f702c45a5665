#include "quantize/methods/factorisation.h"

#include "formats/selection.h"
#include "layers/dispatch.h"
#include "quantize/methods/device_arrays.h"

namespace narrowgauge {
namespace {

struct Factorisation {
  Context& context;
  const Tensor& matrix;
  float* pivots;

  /// The rows above these have been taken out of them.
  void finish_rows(std::int64_t begin, std::int64_t end) const {
    const std::int64_t size = columns_of(matrix);
    if (end - begin <= FactorRows::kMaxRows) {
      run<FactorRows>(context, {.rows = end - begin, .size = size - begin},
                      {.matrix = corner_of(matrix, begin, begin), .pivots = pivots + begin});
      return;
    }
    const std::int64_t middle = split_of(begin, end);
    finish_rows(begin, middle);
    const Matrix finished = corner_of(matrix, begin, middle);
    const AddProducts::Problem update = {.rows = end - middle,
                                         .columns = size - middle,
                                         .depth = middle - begin,
                                         .subtract = true,
                                         .upper = true};
    run<AddProducts>(
        context, update,
        {.left = finished, .right = finished, .sums = corner_of(matrix, middle, middle)});
    finish_rows(middle, end);
  }
};

}  // namespace

std::vector<float> factorise(Context& context, const Tensor& matrix) {
  const std::int64_t size = columns_of(matrix);
  const Tensor pivots = context.allocate(DType::f32, {1, size});
  const Factorisation factorisation = {
      .context = context, .matrix = matrix, .pivots = elements_of<float>(pivots)};
  factorisation.finish_rows(0, size);
  return load_row(to_host(context, pivots), 0);
}

}  // namespace narrowgauge
