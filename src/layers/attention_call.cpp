#include "layers/attention_call.h"

#include <span>

namespace narrowgauge {

using LogSums = Attend::LogSums;
using Parts = CacheAppend::Parts;

AttentionCall::AttentionCall(const AttentionCore& core, const Form& form)
    : core_(core),
      form_(form),
      pages_(plan_.add(1, form.page_bytes)),
      exchanged_(plan_.add(1, core.split().bytes(exchange()))) {
  // One more row holds the zeros that padding gets.
  const auto stage = [this](std::int64_t heads, std::int64_t size) {
    return Staged{.columns = heads * size,
                  .dtype = form_.dtype,
                  .part = plan_.add(tokens() + 1, heads * size, form_.dtype)};
  };
  const Heads& heads = core.heads();
  if (form.padded_rows && form.parts != Parts::queries) {
    keys_ = stage(heads.key_value, heads.size);
    if (!form.batch.format.latent) {
      values_ = stage(heads.key_value, heads.value_size());
    }
  }
  if (!attends()) {
    return;
  }
  queries_ = stage(heads.query, heads.size);
  if (form.shifted) {
    sink_queries_ = stage(heads.query, heads.size);
  }
  if (stages_output()) {
    output_ = stage(heads.query, heads.value_size());
  }
  if (form.log_sums ? form.padded_rows.has_value() : form.shifted) {
    log_sums_ = {.columns = heads.query,
                 .part = plan_.add(tokens() + 1, bytes_of(DType::f32, heads.query))};
  }
}

void AttentionCall::prepare(Preparation& preparation) const {
  preparation.reserve(Scratch::layer, plan_.bytes());
  core_.split().prepare(preparation, exchange());
  const bool padded = form_.padded_rows.has_value();
  for (const Staged& input : {queries_, keys_, values_}) {
    if (padded && input.columns > 0) {
      preparation.add<Prologue>(input.copy(tokens()).problem(/*gathered=*/true));
    }
  }
  preparation.add<CacheAppend>(append_problem(form_.parts));
  if (!attends()) {
    return;
  }
  core_.prepare_attend(preparation, attend_problem(first_log_sums()));
  if (form_.shifted) {
    preparation.add<CacheAppend>(append_problem(Parts::queries));
    core_.prepare_attend(preparation, attend_problem(LogSums::merged));
  }
  const std::int64_t rows = form_.padded_rows.value_or(tokens());
  if (stages_output()) {
    preparation.add<Prologue>(output_.copy(rows).problem(padded));
  }
  if (padded && form_.log_sums) {
    preparation.add<Prologue>(log_sums_.copy(rows).problem(padded));
  }
}

std::byte* AttentionCall::page_memory(Context& context) const {
  return place(context, {.part = pages_}).data;
}

void AttentionCall::run(Context& context, const LayerBatch& batch, const Operands& operands) const {
  std::byte* memory = place(context, {.part = exchanged_}).data;
  Operands whole = operands;
  whole.rows = core_.split().begin(context, exchange(), operands.rows, memory);
  run_whole(context, batch, whole);
  core_.split().finish(context, exchange(), operands.rows, memory);
}

void AttentionCall::run_whole(Context& context, const LayerBatch& batch,
                              const Operands& operands) const {
  append(context, batch, operands);
  if (!attends()) {
    return;
  }
  attend(context, batch, operands);
  if (stages_output()) {
    deliver(context, output_, operands.rows.output, operands);
  }
  if (form_.padded_rows && form_.log_sums) {
    deliver(context, log_sums_, operands.rows.log_sums, operands);
  }
}

Matrix AttentionCall::place(Context& context, const Staged& rows) const {
  return rows.part.in(context.impl().scratch(Scratch::layer, plan_.bytes()));
}

ExchangeCall AttentionCall::exchange() const {
  return {.rows = form_.padded_rows.value_or(tokens()),
          .dtype = form_.dtype,
          .parts = form_.parts,
          .log_sums = form_.log_sums};
}

CacheAppend::Problem AttentionCall::append_problem(Parts parts) const {
  return core_.append_problem(form_.batch, form_.dtype, parts);
}

Attend::Problem AttentionCall::attend_problem(LogSums log_sums) const {
  Attend::Problem problem = core_.attend_problem(form_.batch, form_.dtype, log_sums);
  problem.mask.padded = problem.mask.padded || form_.shifted;
  return problem;
}

LogSums AttentionCall::first_log_sums() const {
  return form_.log_sums || form_.shifted ? LogSums::written : LogSums::unused;
}

Matrix AttentionCall::packed(Context& context, const Staged& rows, const Matrix& given,
                             const Operands& operands) const {
  if (!form_.padded_rows || rows.columns == 0) {
    return given;
  }
  const Matrix copy = place(context, rows);
  rows.copy(tokens()).run(context, given, operands.padding.padded_rows, copy);
  return copy;
}

void AttentionCall::append(Context& context, const LayerBatch& batch,
                           const Operands& operands) const {
  const Matrix queries = packed(context, queries_, operands.rows.queries, operands);
  // These come first, since the others may be prepared in place.
  if (form_.shifted) {
    LayerBatch ranked = batch;
    ranked.tables.positions = operands.shift.positions;
    core_.append(context, append_problem(Parts::queries), ranked,
                 {.queries = queries, .prepared_queries = place(context, sink_queries_)});
  }
  core_.append(context, append_problem(form_.parts), batch,
               {.queries = queries,
                .keys = packed(context, keys_, operands.rows.keys, operands),
                .values = packed(context, values_, operands.rows.values, operands),
                .prepared_queries = place(context, queries_)});
}

void AttentionCall::attend(Context& context, LayerBatch batch, const Operands& operands) const {
  const Matrix log_sums =
      log_sums_.columns > 0 ? place(context, log_sums_) : operands.rows.log_sums;
  AttentionCore::AttendRows rows = {
      .prepared_queries = place(context, queries_),
      .output = stages_output() ? place(context, output_) : operands.rows.output,
      .log_sums = log_sums.row<float>(0)};
  if (!form_.shifted) {
    core_.attend(context, attend_problem(first_log_sums()), batch, rows);
    return;
  }
  batch.mask.padding = operands.shift.sliding_keys;
  core_.attend(context, attend_problem(LogSums::written), batch, rows);
  batch.mask.padding = operands.shift.sink_keys;
  rows.prepared_queries = place(context, sink_queries_);
  core_.attend(context, attend_problem(LogSums::merged), batch, rows);
}

void AttentionCall::deliver(Context& context, const Staged& rows, const Matrix& destination,
                            const Operands& operands) const {
  const Matrix source = place(context, rows);
  if (form_.padded_rows) {
    context.impl().runtime().fill(std::span(source.row(tokens()), source.row_bytes), std::byte{0},
                                  context.impl().stream());
  }
  rows.copy(form_.padded_rows.value_or(tokens()))
      .run(context, source, operands.padding.packed_rows, destination);
}

}  // namespace narrowgauge
