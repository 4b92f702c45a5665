#include "checkpoint/stored_values.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/tensor_files.h"
#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/selection.h"

namespace narrowgauge {

Tensor load_finite(const StoredTensor& stored, const Shape& shape, std::optional<DType> type) {
  Tensor tensor = reshaped(stored.load(), shape, type);
  const std::int64_t columns = columns_of(tensor);
  parallel_for({.items = rows_of(tensor), .item_cost = columns}, [&](std::int64_t row) {
    const std::vector<float> values = load_row(tensor, row);
    const auto bad = std::ranges::find_if_not(values, [](float x) { return std::isfinite(x); });
    if (bad != values.end()) {
      throw CheckpointError(concat(locate(stored), " must be finite, but holds ",
                                   std::isnan(*bad) ? "NaN" : "an infinity", " at element ",
                                   row * columns + (bad - values.begin())));
    }
  });
  return tensor;
}

std::vector<std::int64_t> load_integers(const StoredTensor& stored) {
  const Tensor values = stored.load();
  if (values.dtype() == DType::i32) {
    return indices_in(values);
  }
  const auto* first = static_cast<const std::int64_t*>(values.data());
  return {first, first + values.elements()};
}

bool is_all_zero(const StoredTensor& stored) {
  return stored.bytes.find_first_not_of('\0') == std::string_view::npos;
}

}  // namespace narrowgauge
