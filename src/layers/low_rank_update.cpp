#include "layers/low_rank_update.h"

#include <utility>

#include "core/check.h"
#include "layers/activations.h"
#include "layers/arguments.h"

namespace narrowgauge {
namespace {

CallShape down_call(CallShape shape) {
  shape.output = shape.input;
  return shape;
}

CallShape up_call(const CallShape& shape) {
  return {.rows = shape.rows.in_place(), .input = shape.input, .output = shape.output};
}

}  // namespace

LowRankUpdate::LowRankUpdate(const Projection& base, const AdapterWeights& weights, DType dtype)
    : down_(base.sibling(kept_matrix(weights.down, dtype))),
      up_(kept_matrix(weights.up, dtype), base.device(), {.bias = weights.bias}) {
  if (weights.gains) {
    require(base.input_ranks() == nullptr,
            "adapter: DoRA needs whole rows of the weight, but its inputs are split among ranks");
    gains_ = upload(*weights.gains, base.device());
  }
}

LowRankUpdate::LowRankUpdate(Projection down, Projection up)
    : down_(std::move(down)), up_(std::move(up)) {}

LowRankUpdate::Layout LowRankUpdate::layout(const CallShape& shape) const {
  const std::int64_t reduced_row_bytes = aligned_row_bytes(shape.input, up_.spec().k);
  const std::int64_t scaled_row_bytes = gains_ ? aligned_row_bytes(shape.output, up_.spec().n) : 0;
  return {.reduced_row_bytes = reduced_row_bytes,
          .scaled_offset = shape.rows.count * reduced_row_bytes,
          .scaled_row_bytes = scaled_row_bytes,
          .bytes = shape.rows.count * (reduced_row_bytes + scaled_row_bytes)};
}

Prologue::Problem LowRankUpdate::scaling(const CallShape& shape) const {
  return {.rows = {.count = shape.rows.count},
          .columns = up_.spec().n,
          .input = shape.output,
          .column_map = {.multiplied = true}};
}

void LowRankUpdate::apply(Context& context, const CallShape& shape,
                          const CallOperands& operands) const {
  const Layout places = layout(shape);
  std::byte* scratch = context.impl().scratch(Scratch::adapter, places.bytes);
  const Matrix reduced = {scratch, places.reduced_row_bytes};
  down_.forward(context, down_call(shape),
                {.input = operands.input,
                 .column_bytes = operands.column_bytes,
                 .gather = operands.gather,
                 .output = reduced,
                 .ranges = operands.ranges});

  Matrix base_result = operands.output;
  if (gains_) {
    base_result = {scratch + places.scaled_offset, places.scaled_row_bytes};
    run<Prologue>(context, scaling(shape),
                  {.input = {.values = operands.output, .multipliers = data_of<float>(gains_)},
                   .output = base_result});
  }
  up_.forward(context, up_call(shape),
              {.input = reduced,
               .residual = base_result,
               .output = operands.output,
               .ranges = operands.ranges});
}

void LowRankUpdate::prepare(Preparation& preparation, const CallShape& shape) const {
  preparation.reserve(Scratch::adapter, layout(shape).bytes);
  down_.prepare_call(preparation, down_.problem(down_call(shape)));
  if (gains_) {
    preparation.add<Prologue>(scaling(shape));
  }
  preparation.add<Matmul>(up_.problem(up_call(shape)));
}

void LowRankUpdate::prepare_all(Preparation& preparation, const CallShape& largest) const {
  down_.prepare(preparation, down_call(largest));
  for (CallShape shape = largest; shape.rows.count > 0; --shape.rows.count) {
    prepare(preparation, shape);
  }
}

}  // namespace narrowgauge
