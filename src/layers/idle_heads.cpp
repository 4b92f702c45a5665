#include "layers/idle_heads.h"

#include <numeric>

#include "layers/exchanges.h"

namespace narrowgauge {

using LogSums = Attend::LogSums;

std::optional<IdleHeads> IdleHeads::of(const Mask& mask, const HeadShare& share) {
  if (!mask.sparsity) {
    return std::nullopt;
  }
  const std::int64_t stride = mask.sparsity->stride;
  const std::int64_t period = stride / std::gcd(stride, mask.sparsity->head_step);
  if (share.query.first % period == 0) {
    return std::nullopt;
  }
  return IdleHeads(share, period);
}

// If there are several groups, each must begin a whole period after where it would.
IdleHeads::IdleHeads(const HeadShare& share, std::int64_t period)
    : share_(share),
      leading_(share.query.first % period),
      wide_group_(share.query.count / share.key_value.count +
                  (share.key_value.count > 1 ? period : leading_)) {}

Indices IdleHeads::numbers() const {
  const std::int64_t group = share_.query.count / share_.key_value.count;
  Indices numbers(share_.key_value.count * wide_group_, kPadding);
  for (std::int64_t head = 0; head < share_.query.count; ++head) {
    numbers[head / group * wide_group_ + leading_ + head % group] = share_.query.first + head;
  }
  return numbers;
}

void IdleHeads::attend(Context& context, const Attend::Problem& problem,
                       Attend::Operands operands) const {
  if (problem.empty()) {
    return;
  }
  const Layout parts = layout(problem);
  std::byte* scratch = context.impl().scratch(Scratch::prologue, parts.bytes);
  const Matrix output = operands.output;
  const Matrix log_sums = {reinterpret_cast<std::byte*>(operands.log_sums),
                           bytes_of(DType::f32, problem.heads.query)};
  context.impl().runtime().fill({scratch, scratch + parts.bytes}, std::byte{0},
                                context.impl().stream());
  copy(context, parts.queries, operands.queries, Direction::widen);
  if (problem.log_sums == LogSums::merged) {
    copy(context, parts.output, output, Direction::widen);
    copy(context, parts.log_sums, log_sums, Direction::widen);
  }

  operands.queries = parts.queries.part.in(scratch);
  operands.output = parts.output.part.in(scratch);
  operands.log_sums = parts.log_sums.part.in(scratch).row<float>(0);
  run<Attend>(context, widened(problem), operands);

  copy(context, parts.output, output, Direction::narrow);
  if (problem.log_sums != LogSums::unused) {
    copy(context, parts.log_sums, log_sums, Direction::narrow);
  }
}

void IdleHeads::prepare(Preparation& preparation, const Attend::Problem& problem) const {
  const Layout parts = layout(problem);
  preparation.reserve(Scratch::prologue, parts.bytes);
  preparation.add<Attend>(widened(problem));
  for (const Widened& rows : {parts.queries, parts.output, parts.log_sums}) {
    preparation.add<Prologue>(rows.group.problem(/*gathered=*/false));
  }
}

Attend::Problem IdleHeads::widened(Attend::Problem problem) const {
  problem.heads.query = problem.heads.key_value * wide_group_;
  return problem;
}

IdleHeads::Layout IdleHeads::layout(const Attend::Problem& problem) const {
  const Heads& heads = problem.heads;
  const std::int64_t tokens = problem.batch.tokens;
  const std::int64_t wide_heads = heads.key_value * wide_group_;
  ScratchPlan plan;
  const auto rows_of = [&](std::int64_t size, DType dtype, std::int64_t row_bytes) {
    return Widened{.group = {.rows = tokens, .columns = heads.group() * size, .dtype = dtype},
                   .head_size = size,
                   .part = plan.add(tokens, row_bytes)};
  };
  const auto aligned = [&](std::int64_t size) {
    return rows_of(size, problem.dtype, aligned_row_bytes(problem.dtype, wide_heads * size));
  };
  return {.queries = aligned(heads.size),
          .output = aligned(heads.value_size()),
          .log_sums = rows_of(1, DType::f32, bytes_of(DType::f32, wide_heads)),
          .bytes = plan.bytes()};
}

void IdleHeads::copy(Context& context, const Widened& rows, const Matrix& narrow,
                     Direction direction) const {
  const DType dtype = rows.group.dtype;
  const Matrix wide = rows.part.in(context.impl().scratch(Scratch::prologue, 0));
  for (std::int64_t group = 0; group < share_.key_value.count; ++group) {
    const Matrix inner = from_column(narrow, group * rows.group.columns, dtype);
    const Matrix outer =
        from_column(wide, (group * wide_group_ + leading_) * rows.head_size, dtype);
    if (direction == Direction::widen) {
      rows.group.run(context, inner, nullptr, outer);
    } else {
      rows.group.run(context, outer, nullptr, inner);
    }
  }
}

}  // namespace narrowgauge
