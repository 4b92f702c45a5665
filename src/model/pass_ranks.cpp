#include "model/pass_ranks.h"

#include <algorithm>

#include "layers/gathered_rows.h"
#include "layers/row_copy.h"
#include "layers/row_share.h"

namespace narrowgauge {
namespace {

struct Exchange {
  Exchange(Collectives& ranks, const GatheredRows::Part& part) : rows(ranks, part, plan) {}

  [[nodiscard]] std::byte* scratch(Context& context) const {
    return context.impl().scratch(Scratch::split, plan.bytes());
  }

  void prepare(Preparation& preparation) const {
    preparation.reserve(Scratch::split, plan.bytes());
  }

  ScratchPlan plan;
  GatheredRows rows;
};

Exchange logits_exchange(const VocabularySplit& split, std::int64_t rows) {
  const Interval widest = std::ranges::max(split.shares, {}, &Interval::count);
  return {*split.ranks, {.rows = rows, .columns = widest.count}};
}

Exchange hidden_exchange(const TokenSplit& split, const RowCopy& all) {
  return {*split.ranks, {RowShare(all.rows, split.ranks.get()).most, all.columns, all.dtype}};
}

}  // namespace

void VocabularySplit::localise(std::span<std::int32_t> tokens,
                               std::span<std::int32_t> picks) const {
  for (std::int64_t row = 0; row < std::ssize(tokens); ++row) {
    const auto share = std::ranges::upper_bound(shares, tokens[row], {}, &Interval::end);
    const std::int64_t owner = share - shares.begin();
    picks[row] = static_cast<std::int32_t>(owner * std::ssize(tokens) + row);
    tokens[row] =
        static_cast<std::int32_t>(owner == ranks->rank() ? tokens[row] - share->first : 0);
  }
}

void VocabularySplit::embed(Context& context, const Write& look_up, const std::int32_t* picks,
                            const Activations& hidden, std::int64_t columns) const {
  const Exchange exchange(*ranks, {hidden.rows, columns, hidden.dtype});
  std::byte* scratch = exchange.scratch(context);
  look_up(exchange.rows.own(scratch));
  exchange.rows.gather(context, scratch);
  RowCopy{hidden.rows, columns, hidden.dtype}.run(context, exchange.rows.from_rank(0, scratch),
                                                  picks, hidden.values);
}

void VocabularySplit::prepare_embed(Preparation& preparation, const CallShape& call,
                                    std::int64_t columns) const {
  const RowCopy picking = {call.rows.count, columns, call.input};
  Exchange(*ranks, {picking.rows, columns, picking.dtype}).prepare(preparation);
  preparation.add<Prologue>(picking.problem(/*gathered=*/true));
}

void VocabularySplit::join_logits(Context& context, const Write& multiply, std::int64_t rows,
                                  const Matrix& logits) const {
  const Exchange exchange = logits_exchange(*this, rows);
  std::byte* scratch = exchange.scratch(context);
  multiply(exchange.rows.own(scratch));
  exchange.rows.gather(context, scratch);
  for (std::int64_t rank = 0; rank < std::ssize(shares); ++rank) {
    const Matrix place = from_column(logits, shares[rank].first, DType::f32);
    RowCopy{rows, shares[rank].count}.run(context, exchange.rows.from_rank(rank, scratch), nullptr,
                                          place);
  }
}

void VocabularySplit::prepare_logits(Preparation& preparation, std::int64_t rows) const {
  logits_exchange(*this, rows).prepare(preparation);
  for (const Interval& share : shares) {
    preparation.add<Prologue>(RowCopy{rows, share.count}.problem(/*gathered=*/false));
  }
}

Interval TokenSplit::own(std::int64_t rows) const {
  const RowShare share(rows, ranks.get());
  return {share.first, share.count};
}

void TokenSplit::join(Context& context, const Activations& hidden, std::int64_t columns) const {
  const RowCopy all = {hidden.rows, columns, hidden.dtype};
  const Interval rows = own(hidden.rows);
  const Exchange exchange = hidden_exchange(*this, all);
  std::byte* scratch = exchange.scratch(context);
  RowCopy{rows.count, columns, hidden.dtype}.run(
      context, {hidden.values.row(rows.first), hidden.values.row_bytes}, nullptr,
      exchange.rows.own(scratch));
  exchange.rows.gather(context, scratch);
  all.run(context, exchange.rows.from_rank(0, scratch), nullptr, hidden.values);
}

void TokenSplit::prepare(Preparation& preparation, const CallShape& call,
                         std::int64_t columns) const {
  const RowCopy all = {call.rows.count, columns, call.input};
  hidden_exchange(*this, all).prepare(preparation);
  for (const std::int64_t rows : {all.rows, own(all.rows).count}) {
    preparation.add<Prologue>(RowCopy{rows, columns, all.dtype}.problem(/*gathered=*/false));
  }
}

}  // namespace narrowgauge
