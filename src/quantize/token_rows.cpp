#include "quantize/token_rows.h"

#include <algorithm>

#include "formats/selection.h"
#include "layers/row_copy.h"
#include "model/chunk.h"

namespace narrowgauge {
namespace {

/// The experts of each token in turn.
Indices route(Context& context, const Activations& tokens, const Router& router) {
  const Route::Problem problem = {.tokens = tokens.rows,
                                  .experts = router.logits(),
                                  .slots = router.routing().value().top_k,
                                  .routing = router.routing()};
  const Tensor logits = context.allocate(DType::f32, {problem.tokens, problem.experts});
  const Matrix logit_rows = as_matrix(logits, "the router's logits");
  router.product()->forward(context, {.rows = {.count = tokens.rows}, .input = tokens.dtype},
                            {.input = tokens.values, .output = logit_rows});

  const std::int64_t length = round_up(std::max(problem.rows(), problem.experts + 1), 64);
  const Tensor tables = context.allocate(DType::i32, {6, length});
  const Matrix table = as_matrix(tables, "the routes");
  run<Route>(context, problem,
             {.logits = logit_rows,
              .selection_bias = router.selection_bias(),
              .ids = table.row<std::int32_t>(0),
              .weights = table.row<float>(1),
              .slot_rows = table.row<std::int32_t>(2),
              .offsets = table.row<std::int32_t>(3),
              .row_tokens = table.row<std::int32_t>(4),
              .row_experts = table.row<std::int32_t>(5)});

  const Tensor ids = Tensor::allocate(DType::i32, {problem.rows()});
  context.copy(Tensor::view(table.data, DType::i32, ids.shape(), {.device = context.device()}),
               ids);
  return indices_in(ids);
}

}  // namespace

TokenRows spread_rows(std::int64_t count, std::int64_t total) {
  TokenRows rows(std::min(count, total));
  for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
    rows[index] = static_cast<std::int32_t>(index * total / std::ssize(rows));
  }
  return rows;
}

void for_each_chunk(Context& context, const Activations& hidden, std::int64_t columns,
                    const TokenRows& rows, const std::function<void(const Activations&)>& visit) {
  const std::int64_t total = std::ssize(rows);
  const Tensor picks = context.allocate(DType::i32, {total});
  context.copy(Tensor::view(rows.data(), DType::i32, {total}), picks);
  const std::int64_t step = std::min(total, chunk_tokens(context.device()));
  const std::int64_t row_bytes = aligned_row_bytes(hidden.dtype, columns);
  const Tensor memory = context.allocate(DType::u8, {step, row_bytes});
  const Matrix chunk = {static_cast<std::byte*>(memory.data()), row_bytes};

  for (std::int64_t first = 0; first < total; first += step) {
    const std::int64_t count = std::min(step, total - first);
    const RowCopy copy = {.rows = count, .columns = columns, .dtype = hidden.dtype};
    copy.run(context, hidden.values, static_cast<const std::int32_t*>(picks.data()) + first, chunk);
    visit({.values = chunk, .rows = count, .dtype = hidden.dtype});
  }
  context.synchronize();
}

std::vector<TokenRows> rows_by_expert(Context& context, const Activations& hidden,
                                      const Router& router) {
  const std::int64_t slots = router.routing().value().top_k;
  std::vector<TokenRows> rows(router.logits());
  std::int64_t slot = 0;
  const auto sort_chunk = [&](const Activations& chunk) {
    for (const std::int64_t expert : route(context, chunk, router)) {
      rows[expert].push_back(static_cast<std::int32_t>(slot++ / slots));
    }
  };
  for_each_chunk(context, hidden, router.product()->spec().k, spread_rows(hidden.rows, hidden.rows),
                 sort_chunk);
  return rows;
}

}  // namespace narrowgauge
