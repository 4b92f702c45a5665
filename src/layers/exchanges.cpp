#include "layers/exchanges.h"

#include <utility>

#include "layers/context_impl.h"

namespace narrowgauge {
namespace {

Tensor bytes_at(const Context& context, const Matrix& rows, Shape leading) {
  leading.push_back(rows.row_bytes);
  return Tensor::view(rows.data, DType::u8, std::move(leading), {.device = context.device()});
}

bool is_empty(const ExchangedRows& exchanged) {
  return exchanged.rows == 0 || exchanged.sent.row_bytes == 0;
}

}  // namespace

void all_gather_rows(Context& context, Collectives& group, const ExchangedRows& exchanged) {
  if (!is_empty(exchanged)) {
    group.all_gather(bytes_at(context, exchanged.sent, {exchanged.rows}),
                     bytes_at(context, exchanged.received, {group.ranks(), exchanged.rows}),
                     context.impl().stream());
  }
}

void all_to_all_rows(Context& context, Collectives& group, const ExchangedRows& exchanged) {
  if (!is_empty(exchanged)) {
    const Shape entries = {group.ranks(), exchanged.rows};
    group.all_to_all(bytes_at(context, exchanged.sent, entries),
                     bytes_at(context, exchanged.received, entries), context.impl().stream());
  }
}

}  // namespace narrowgauge
