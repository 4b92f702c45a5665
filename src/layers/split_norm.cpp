#include "layers/split_norm.h"

#include <utility>

#include "layers/exchanges.h"

namespace narrowgauge {

SplitNorm::SplitNorm(const RowNorm::Description& whole, Columns columns, std::string_view what,
                     Device device)
    : norm_(whole, what, device), whole_columns_(whole.columns), columns_(std::move(columns)) {}

void SplitNorm::forward(Context& context, const Activations& input, const Matrix& output) const {
  if (!columns_.group) {
    norm_.forward(context, input, output);
    return;
  }
  Collectives& group = *columns_.group;
  const Layout parts = layout(input.rows, input.dtype);
  std::byte* scratch = context.impl().scratch(Scratch::prologue, parts.bytes);
  const Matrix whole = parts.whole.in(scratch);
  const Matrix normalised = parts.normalised.in(scratch);
  const RowCopy copy = {.rows = input.rows, .columns = columns_.own, .dtype = input.dtype};
  const std::int64_t holders = group.ranks() * columns_.own / whole_columns_;
  const auto columns_of_rank = [&](const Matrix& rows, std::int64_t rank) {
    return from_column(rows, rank / holders * columns_.own, input.dtype);
  };

  copy.run(context, input.values, nullptr, parts.gathered.own(scratch));
  parts.gathered.gather(context, scratch);
  for (std::int64_t rank = 0; rank < group.ranks(); rank += holders) {
    copy.run(context, parts.gathered.from_rank(rank, scratch), nullptr,
             columns_of_rank(whole, rank));
  }
  norm_.forward(context, {whole, input.rows, input.dtype}, normalised);
  copy.run(context, columns_of_rank(normalised, group.rank()), nullptr, output);
}

void SplitNorm::prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
  preparation.add<Prologue>(norm_.problem(rows, dtype));
  if (columns_.group) {
    preparation.add<Prologue>(RowCopy{rows, columns_.own, dtype}.problem(/*gathered=*/false));
    preparation.reserve(Scratch::prologue, layout(rows, dtype).bytes);
  }
}

SplitNorm::Layout SplitNorm::layout(std::int64_t rows, DType dtype) const {
  ScratchPlan plan;
  return {.gathered = GatheredRows(*columns_.group, {rows, columns_.own, dtype}, plan),
          .whole = plan.add(rows, whole_columns_, dtype),
          .normalised = plan.add(rows, whole_columns_, dtype),
          .bytes = plan.bytes()};
}

}  // namespace narrowgauge
