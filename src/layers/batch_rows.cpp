#include "layers/batch_rows.h"

#include <functional>
#include <numeric>
#include <span>
#include <string>

#include "core/check.h"
#include "layers/attention_batch_impl.h"

namespace narrowgauge {
namespace {

using Axes = std::span<const std::int64_t>;

std::int64_t product_of(Axes axes) {
  return std::reduce(axes.begin(), axes.end(), std::int64_t{1}, std::multiplies());
}

/// They may take several axes, as prompts and their beams do.
bool begins_with(Axes axes, std::int64_t sequences) {
  for (std::size_t count = 0; count <= axes.size(); ++count) {
    if (product_of(axes.first(count)) == sequences) {
      return true;
    }
  }
  return false;
}

std::string describe(const RowShape& row) {
  const std::string flat = concat("[..., ", row.columns, "]");
  return row.heads ? concat(flat, " or [..., ", *row.heads, ", ", row.columns / *row.heads, "]")
                   : flat;
}

}  // namespace

bool RowShape::splits(const Shape& shape) const {
  return heads && shape.size() >= 2 && shape[shape.size() - 2] == *heads &&
         shape.back() == columns / *heads;
}

void check_batch_rows(const AttentionBatch& batch, const Shape& shape, std::string_view what,
                      const RowShape& row) {
  const bool is_flat = !shape.empty() && shape.back() == row.columns;
  const std::size_t row_axes = row.splits(shape) ? 2 : static_cast<std::size_t>(is_flat);
  const Axes leading = Axes(shape).first(shape.size() - row_axes);
  if (row_axes == 0 || product_of(leading) != batch.rows()) {
    throw InvalidArgument(concat(what, " must be ", describe(row), " with the batch's ",
                                 batch.rows(), " rows, got ", shape));
  }
  // A context rank's run need not begin with a sequence.
  const std::optional<PaddedRows> padding = batch.impl().extras().padding();
  if (padding && batch.impl().context_ranks() == nullptr) {
    require(leading.size() < 2 || begins_with(leading, batch.sequences()), what,
            " must begin with the axes [sequences, padded_tokens] = [", batch.sequences(), ", ",
            padding->padded_tokens, "], got ", shape);
  }
}

void BatchRows::check(const Tensor& tensor, std::string_view what, const RowShape& row) const {
  check_float(tensor.dtype(), what);
  require(tensor.dtype() == dtype, what, " must be ", dtype, " like the other tensors, got ",
          tensor.dtype());
  check_batch_rows(batch, tensor.shape(), what, row);
}

}  // namespace narrowgauge
