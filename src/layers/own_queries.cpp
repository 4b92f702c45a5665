#include "layers/own_queries.h"

#include <cstdint>

#include "core/check.h"
#include "layers/exchanges.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"

namespace narrowgauge {
namespace {

/// A table by distance for queries that count as `shift` tokens later than they are. Each head's
/// row is the true one, followed by 2 x `shift` copies of its last entry.
class ShiftedBias {
 public:
  ShiftedBias(std::int64_t heads, std::int64_t reach, std::int64_t shift)
      : reach_(reach + shift),
        rows_{.rows = heads, .columns = 2 * reach + 1},
        ends_{.rows = 2 * shift, .columns = 1},
        table_(plan_.add(heads, bytes_of(DType::f32, 2 * reach_ + 1))),
        zeros_(plan_.add(1, bytes_of(DType::i32, ends_.rows))) {
    require(heads * (2 * reach_ + 1) <= INT32_MAX, "attention: the relative bias of ", heads,
            " heads cannot reach ", reach_, " tokens, as context parallel needs it to");
  }

  [[nodiscard]] ScoreTables write(Context& context, ScoreTables tables) const {
    std::byte* scratch = context.impl().scratch(Scratch::prologue, plan_.bytes());
    const Matrix table = table_.in(scratch);
    const Matrix zeros = zeros_.in(scratch);
    const Matrix given = {reinterpret_cast<std::byte*>(const_cast<float*>(tables.bias)),
                          bytes_of(DType::f32, rows_.columns)};
    context.impl().runtime().fill({zeros.data, zeros.row(1)}, std::byte{0},
                                  context.impl().stream());
    rows_.run(context, given, nullptr, table);
    for (std::int64_t head = 0; head < rows_.rows; ++head) {
      const Matrix entries = {table.row(head), sizeof(float)};
      ends_.run(context, from_row(entries, rows_.columns - 1), zeros.row<std::int32_t>(0),
                from_row(entries, rows_.columns));
    }
    tables.bias = table.row<float>(0);
    tables.reach = reach_;
    return tables;
  }

  void prepare(Preparation& preparation) const {
    preparation.reserve(Scratch::prologue, plan_.bytes());
    preparation.add<Prologue>(rows_.problem(/*gathered=*/false));
    preparation.add<Prologue>(ends_.problem(/*gathered=*/true));
  }

 private:
  std::int64_t reach_;
  RowCopy rows_;
  RowCopy ends_;
  ScratchPlan plan_;
  ScratchPlan::Part table_;
  ScratchPlan::Part zeros_;
};

void attend_run(Context& context, Attend::Problem problem, Attend::Operands operands,
                const QueryRun& run) {
  problem.batch.tokens = run.tokens;
  problem.batch.max_new_tokens = run.max_new_tokens;
  operands.queries = from_row(operands.queries, run.first);
  operands.output = from_row(operands.output, run.first);
  operands.batch.first_token = run.first_token;
  operands.batch.sequence_of += run.first;
  if (problem.mask.extent != MaskExtent::cross) {
    operands.batch.cached = run.cached;
  }
  if (problem.mask.custom != Mask::Custom::none) {
    operands.mask.custom.data = operands.mask.custom.row(run.first);
  }
  if (problem.log_sums != Attend::LogSums::unused) {
    operands.log_sums += run.first * problem.heads.query;
  }
  if (problem.score.bias == Score::Bias::by_distance && run.shift > 0) {
    const ShiftedBias bias(problem.heads.query, operands.score.reach, run.shift);
    operands.score = bias.write(context, operands.score);
  }
  narrowgauge::run<Attend>(context, problem, operands);
}

}  // namespace

void attend_own_queries(Context& context, const Attend::Problem& problem,
                        const Attend::Operands& operands, std::span<const QueryRun> runs) {
  for (const QueryRun& run : runs) {
    attend_run(context, problem, operands, run);
  }
}

void prepare_own_queries(Preparation& preparation, const Attend::Problem& problem,
                         std::int64_t bias_reach) {
  preparation.add<Attend>(problem);
  if (problem.score.bias == Score::Bias::by_distance) {
    ShiftedBias(problem.heads.query, bias_reach, problem.batch.tokens).prepare(preparation);
  }
}

}  // namespace narrowgauge
