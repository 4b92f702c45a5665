#include "ops/route_data.h"

#include "support/data.h"

namespace narrowgauge::test {

Outputs RouteData::run(Rig& rig, Spacing spacing) const {
  using enum DType;
  const Shape by_slot = {problem.tokens, problem.slots};
  const Placed chosen = problem.routing ? rig.output(i32, by_slot)
                                        : rig.output(Tensor::view(ids.data(), i32, by_slot));
  const Placed weights = rig.output(f32, by_slot);
  const Placed slot_rows = rig.output(i32, by_slot);
  const Placed offsets = rig.output(i32, {problem.experts + 1, 1});
  const Placed row_tokens = rig.output(i32, {problem.rows(), 1});
  const Placed row_experts = rig.output(i32, {problem.rows(), 1});

  Route::Operands operands = {.selection_bias = rig.input(selection_bias),
                              .ids = chosen.matrix.row<std::int32_t>(0),
                              .weights = weights.matrix.row<float>(0),
                              .slot_rows = slot_rows.matrix.row<std::int32_t>(0),
                              .offsets = offsets.matrix.row<std::int32_t>(0),
                              .row_tokens = row_tokens.matrix.row<std::int32_t>(0),
                              .row_experts = row_experts.matrix.row<std::int32_t>(0)};
  if (problem.routing) {
    operands.logits = rig.input(tensor_of(f32, {problem.tokens, problem.experts}, logits), spacing);
  }
  rig.run<Route>(problem, operands);
  return {Rig::read(chosen),  Rig::read(weights),    Rig::read(slot_rows),
          Rig::read(offsets), Rig::read(row_tokens), Rig::read(row_experts)};
}

Outputs RouteData::expected() const {
  Rig rig(Device::reference());
  return run(rig);
}

std::vector<std::int32_t> integers_of(const Tensor& tensor) {
  const auto* first = static_cast<const std::int32_t*>(tensor.data());
  return {first, first + tensor.elements()};
}

}  // namespace narrowgauge::test
