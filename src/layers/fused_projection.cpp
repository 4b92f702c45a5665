#include "layers/fused_projection.h"

#include <utility>

#include "layers/activations.h"

namespace narrowgauge {

FusedProjection::FusedProjection(std::vector<AdaptedProjection> parts,
                                 std::optional<Activation> gate)
    : parts_(std::move(parts)), gate_(gate) {
  for (const AdaptedProjection& part : parts_) {
    width_ += part.base().problem({}).output_columns();
  }
}

FusedProjection FusedProjection::clone() const {
  FusedProjection copy = *this;
  for (AdaptedProjection& part : copy.parts_) {
    part = part.clone();
  }
  return copy;
}

Prologue::Problem FusedProjection::gating(const CallShape& shape) const {
  return {.rows = {.count = shape.rows.count},
          .columns = output_columns(),
          .input = shape.output,
          .gate = gate_};
}

void FusedProjection::write_parts(Context& context, const CallShape& shape,
                                  CallOperands operands) const {
  for (const AdaptedProjection& part : parts_) {
    part.forward(context, shape, operands);
    operands.output.data += bytes_of(shape.output, part.base().problem(shape).output_columns());
  }
}

void FusedProjection::forward(Context& context, const CallShape& shape,
                              const CallOperands& operands) const {
  if (!gate_) {
    write_parts(context, shape, operands);
    return;
  }
  const std::int64_t row_bytes = aligned_row_bytes(shape.output, width_);
  CallOperands ungated = operands;
  ungated.output = {context.impl().scratch(Scratch::parts, shape.rows.count * row_bytes),
                    row_bytes};
  write_parts(context, shape, ungated);
  run<Prologue>(context, gating(shape),
                {.input = {.values = ungated.output}, .output = operands.output});
}

void FusedProjection::prepare(Preparation& preparation, const CallShape& shape) const {
  for (const AdaptedProjection& part : parts_) {
    part.prepare(preparation, shape);
  }
  if (gate_) {
    preparation.reserve(Scratch::parts, shape.rows.count * aligned_row_bytes(shape.output, width_));
    preparation.add<Prologue>(gating(shape));
  }
}

}  // namespace narrowgauge
