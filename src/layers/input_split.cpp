#include "layers/input_split.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "layers/gathered_rows.h"
#include "layers/partial_sums.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

bool scales_span_rows(const Matmul::Problem& call) {
  return scales_span_rows(call.weight.scheme, call.static_scale);
}

PartialSums sums_of(const Matmul::Problem& call) {
  return {.rows = call.rows.count, .columns = call.weight.n, .dtype = call.output};
}

Prologue::Problem without_quantization(const Prologue::Problem& prologue) {
  return {.rows = prologue.rows,
          .columns = prologue.columns,
          .input = prologue.input,
          .column_map = prologue.column_map};
}

/// Quantizes whole rows. Each begins with this rank's columns as its weight wants them, so the
/// product reads only their start.
class WholeRows {
 public:
  WholeRows(const InputSplit& split, const Matmul::Problem& call, ScratchPlan& plan)
      : split_(split),
        call_(call),
        own_(without_quantization(call.prologue())),
        others_start_(
            round_up(own_.columns, std::max<std::int64_t>(call.prologue().block_columns(), 1))),
        columns_(others_start_ + others_columns()),
        gathered_(*split.ranks, {rows(), widest(), call.input}, plan),
        whole_(plan.add(rows(), columns_, call.input)) {}

  /// Returns the operands of `after_prologue()`.
  [[nodiscard]] Matmul::Operands quantize(Context& context, Matmul::Operands operands,
                                          std::byte* scratch) const {
    const Matrix whole = whole_.in(scratch);
    if (others_start_ != own_.columns) {
      context.impl().runtime().fill({whole.data, whole.row(rows())}, {}, context.impl().stream());
    }
    run<Prologue>(context, own_, {.input = operands.input, .output = whole});
    run<Prologue>(context, sending(), {.input = operands.input, .output = gathered_.own(scratch)});
    gathered_.gather(context, scratch);

    Matrix next = from_column(whole, others_start_, call_.input);
    for (std::int64_t rank = 0; rank < ranks(); ++rank) {
      if (rank != split_.ranks->rank()) {
        copying(rank).run(context, gathered_.from_rank(rank, scratch), nullptr, next);
        next.data += bytes_of(call_.input, width(rank));
      }
    }
    operands.input = {.values = whole};
    return stage(context, whole_call(), operands);
  }

  void prepare(Preparation& preparation) const {
    preparation.add<Prologue>(own_);
    preparation.add<Prologue>(sending());
    for (std::int64_t rank = 0; rank < ranks(); ++rank) {
      preparation.add<Prologue>(copying(rank).problem(/*gathered=*/false));
    }
    prepare_stage(preparation, whole_call());
  }

 private:
  [[nodiscard]] std::int64_t rows() const { return call_.rows.count; }
  [[nodiscard]] std::int64_t ranks() const { return split_.ranks->ranks(); }

  [[nodiscard]] std::int64_t width(std::int64_t rank) const {
    return split_.shares.empty() ? own_.input_columns() : split_.shares[rank].count;
  }

  [[nodiscard]] std::int64_t widest() const {
    const std::vector<Interval>& shares = split_.shares;
    return shares.empty() ? width(0) : std::ranges::max(shares, {}, &Interval::count).count;
  }

  [[nodiscard]] std::int64_t others_columns() const {
    const std::int64_t all =
        split_.shares.empty() ? ranks() * width(0) : split_.shares.back().end();
    return all - own_.input_columns();
  }

  /// The others cannot know how much reordering pads, and the order changes no scale.
  [[nodiscard]] Prologue::Problem sending() const {
    Prologue::Problem problem = own_;
    problem.columns = own_.input_columns();
    problem.column_map.reordered_from.reset();
    return problem;
  }

  [[nodiscard]] RowCopy copying(std::int64_t rank) const {
    return {.rows = rows(), .columns = width(rank), .dtype = call_.input};
  }

  [[nodiscard]] Matmul::Problem whole_call() const {
    Matmul::Problem whole = call_;
    whole.weight.k = columns_;
    whole.column_map = {};
    whole.prologue_by_expert = false;
    return whole;
  }

  const InputSplit& split_;
  const Matmul::Problem& call_;
  /// The call's prologue, up to the quantization.
  Prologue::Problem own_;
  /// After zeros that fill this rank's last block.
  std::int64_t others_start_;
  std::int64_t columns_;
  GatheredRows gathered_;
  ScratchPlan::Part whole_;
};

struct Layout {
  Layout(const InputSplit& split, const Matmul::Problem& call) {
    if (scales_span_rows(call)) {
      whole_rows.emplace(split, call, plan);
    }
    if (split.sums) {
      terms = plan.add(call.rows.count, sums_of(call).row_bytes());
    }
  }

  ScratchPlan plan;
  std::optional<WholeRows> whole_rows;
  ScratchPlan::Part terms;
};

}  // namespace

bool scales_span_rows(const Scheme& scheme, bool has_static_scale) {
  const std::optional<Quantization>& format = scheme.activations;
  return format && !has_static_scale &&
         (format->outer_block || format->block.columns == Block::kWhole);
}

Matmul::Problem InputSplit::own_product(const Matmul::Problem& call) const {
  Matmul::Problem own = scales_span_rows(call) ? call.after_prologue() : call;
  if (sums) {
    own.output = DType::f32;
  }
  return own;
}

void InputSplit::run(Context& context, const Matmul::Problem& call, Matmul::Operands operands,
                     std::string_view kernel) const {
  if (call.empty()) {
    return;
  }
  const Layout layout(*this, call);
  std::byte* scratch = context.impl().scratch(Scratch::split, layout.plan.bytes());
  if (layout.whole_rows) {
    operands = layout.whole_rows->quantize(context, operands, scratch);
  }
  if (!is_first()) {
    operands.bias = nullptr;
  }
  if (!sums) {
    narrowgauge::run<Matmul>(context, own_product(call), operands, kernel);
    return;
  }
  const Matrix terms = layout.terms.in(scratch);
  const Matrix residual = std::exchange(operands.residual, {});
  const Matrix output = std::exchange(operands.output, terms);
  narrowgauge::run<Matmul>(context, own_product(call), operands, kernel);
  sums_of(call).add_up(context, *ranks, terms);
  sums_of(call).round(context, terms, residual, output);
}

void InputSplit::prepare(Preparation& preparation, const Matmul::Problem& call,
                         std::string_view kernel) const {
  const Layout layout(*this, call);
  preparation.reserve(Scratch::split, layout.plan.bytes());
  if (layout.whole_rows) {
    layout.whole_rows->prepare(preparation);
  }
  preparation.add<Matmul>(own_product(call), kernel);
  if (sums) {
    preparation.add<Combine>(sums_of(call).rounding());
  }
}

}  // namespace narrowgauge
