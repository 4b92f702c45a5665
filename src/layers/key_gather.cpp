#include "layers/key_gather.h"

#include <utility>

#include "layers/exchanges.h"
#include "layers/head_widths.h"
#include "layers/row_copy.h"
#include "layers/row_share.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

class KeyGather final : public TokenExchange {
 public:
  KeyGather(std::shared_ptr<Collectives> group, const Heads& heads, bool latent)
      : group_(std::move(group)), heads_(heads), latent_(latent) {}

  [[nodiscard]] std::int64_t bytes(const ExchangeCall& call) const override {
    return layout(call).bytes;
  }

  [[nodiscard]] AttentionRows begin(Context& context, const ExchangeCall& call,
                                    const AttentionRows& own, std::byte* memory) const override {
    const RowShare run(call.rows, group_.get());
    const Copies copy = copies(call);
    const Layout parts = layout(call);
    const Matrix received = parts.keys_and_values.in(memory);
    const Matrix sent = {context.impl().scratch(Scratch::prologue, run.most * received.row_bytes),
                         received.row_bytes};
    copy.keys.run(context, own.keys, nullptr, sent);
    copy.values.run(context, own.values, nullptr, from_column(sent, copy.keys.columns, call.dtype));
    all_gather_rows(context, *group_, {sent, received, run.most});

    const Matrix queries = parts.queries.in(memory);
    if (call.rows * queries.row_bytes > 0) {
      context.impl().runtime().fill({queries.data, queries.row(call.rows)}, std::byte{0},
                                    context.impl().stream());
    }
    copy.queries.run(context, own.queries, nullptr, from_row(queries, run.first));
    return {.queries = queries,
            .keys = received,
            .values = from_column(received, copy.keys.columns, call.dtype),
            .prepared_queries = queries,
            .output = parts.output.in(memory),
            .log_sums = parts.log_sums.in(memory)};
  }

  void finish(Context& context, const ExchangeCall& call, const AttentionRows& own,
              std::byte* memory) const override {
    const std::int64_t first = RowShare(call.rows, group_.get()).first;
    const Copies copy = copies(call);
    const Layout parts = layout(call);
    copy.output.run(context, from_row(parts.output.in(memory), first), nullptr, own.output);
    copy.log_sums.run(context, from_row(parts.log_sums.in(memory), first), nullptr, own.log_sums);
  }

  void prepare(Preparation& preparation, const ExchangeCall& call) const override {
    const std::int64_t most = RowShare(call.rows, group_.get()).most;
    preparation.reserve(Scratch::prologue, most * layout(call).keys_and_values.row_bytes);
    const Copies copy = copies(call);
    for (const RowCopy& rows : {copy.queries, copy.keys, copy.values, copy.output, copy.log_sums}) {
      preparation.add<Prologue>(rows.problem(/*gathered=*/false));
    }
  }

 private:
  /// Of this rank's rows. Those that the call does without have none.
  struct Copies {
    RowCopy queries;
    RowCopy keys;
    RowCopy values;
    RowCopy output;
    RowCopy log_sums;
  };

  struct Layout {
    ScratchPlan::Part queries;
    ScratchPlan::Part keys_and_values;
    ScratchPlan::Part output;
    ScratchPlan::Part log_sums;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Copies copies(const ExchangeCall& call) const {
    const HeadWidths widths(heads_, call.parts, latent_);
    const std::int64_t rows = RowShare(call.rows, group_.get()).count;
    const auto of = [rows](std::int64_t columns, DType dtype) {
      return RowCopy{.rows = columns > 0 ? rows : 0, .columns = columns, .dtype = dtype};
    };
    return {.queries = of(widths.queries, call.dtype),
            .keys = of(widths.keys, call.dtype),
            .values = of(widths.values, call.dtype),
            .output = of(widths.attended, call.dtype),
            .log_sums = of(call.log_sums ? heads_.query : 0, DType::f32)};
  }

  [[nodiscard]] Layout layout(const ExchangeCall& call) const {
    const HeadWidths widths(heads_, call.parts, latent_);
    const std::int64_t gathered = group_->ranks() * RowShare(call.rows, group_.get()).most;
    ScratchPlan plan;
    return {.queries = plan.add(call.rows, widths.queries, call.dtype),
            .keys_and_values = plan.add(gathered, widths.keys + widths.values, call.dtype),
            .output = plan.add(call.rows, widths.attended, call.dtype),
            .log_sums = plan.add(call.log_sums ? call.rows : 0, bytes_of(DType::f32, heads_.query)),
            .bytes = plan.bytes()};
  }

  std::shared_ptr<Collectives> group_;
  Heads heads_;
  bool latent_;
};

}  // namespace

std::shared_ptr<const TokenExchange> key_gather(std::shared_ptr<Collectives> group,
                                                const Heads& heads, bool latent) {
  return std::make_shared<const KeyGather>(std::move(group), heads, latent);
}

}  // namespace narrowgauge
