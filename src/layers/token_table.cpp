#include "layers/token_table.h"

#include <numeric>

#include "core/parallel.h"
#include "formats/numbers.h"
#include "layers/activations.h"

namespace narrowgauge {

bool has_cheap_rows(Device device) {
  return device.is_host() && backend_of(device.kind).layout.panel_rows() > 0;
}

std::int64_t TokenTable::row_bytes() const {
  return aligned_row_bytes(dtype_, std::get<Projection>(rows_).spec().k);
}

std::int64_t TokenTable::scratch_bytes(std::int64_t count) const {
  return count * row_bytes() + bytes_of(DType::i32, count);
}

TokenTable::Rows TokenTable::look_up(Context& context, const std::int32_t* tokens,
                                     std::int64_t count) const {
  if (const auto* dense = std::get_if<Tensor>(&rows_)) {
    return {.table = as_matrix(*dense, "the token table"), .indices = tokens};
  }
  const auto& packed = std::get<Projection>(rows_);
  const Matrix table = {context.impl().scratch(Scratch::layer, scratch_bytes(count)), row_bytes()};
  const Workload work = {.items = count,
                         .item_cost = packed.spec().k,
                         .threads = context.impl().hardware().processors};
  parallel_for(work, [&](std::int64_t index) {
    store_numbers(table.row(index), dtype_, packed.row_values(tokens[index]));
  });
  auto* indices = table.row<std::int32_t>(count);
  std::iota(indices, indices + count, 0);
  return {.table = table, .indices = indices};
}

void TokenTable::prepare(Preparation& preparation, std::int64_t count) const {
  if (std::holds_alternative<Projection>(rows_)) {
    preparation.reserve(Scratch::layer, scratch_bytes(count));
  }
}

}  // namespace narrowgauge
