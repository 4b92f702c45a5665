#include "ops/matmul_table.h"

#include "core/check.h"
#include "layers/projection.h"

namespace narrowgauge::test {
namespace {

MatmulCase make_case(const std::string& label, const Scheme& scheme, MatmulTable::Sizes sizes,
                     const MatmulTable::Variation& variation) {
  using enum Spacing;
  const DType element =
      scheme.weights ? scheme.weights->element : variation.weight_type.value_or(variation.type);
  const WeightSpec weight = {.scheme = scheme, .element = element, .n = sizes.n, .k = sizes.k};
  Matmul::Problem problem = {.rows = {.count = sizes.m, .gathered = variation.gathered},
                             .weight = packed_spec(weight, variation.math),
                             .input = variation.type,
                             .epilogue = variation.epilogue,
                             .output = variation.output_type.value_or(variation.type),
                             .math = variation.math,
                             .column_map = variation.column_map,
                             .static_scale = variation.static_scale,
                             .prologue_by_expert = variation.prologue_by_expert};
  if (variation.prequantized) {
    problem = problem.after_prologue();
  }
  const std::int64_t row_bytes =
      bytes_of(problem.input, variation.column_map.reordered_from.value_or(sizes.k));
  problem.input_aligned =
      !variation.column_map.strided &&
      (variation.input == padded || (variation.input == dense && row_bytes % 16 == 0));
  if (variation.norm) {
    problem.norm = Norm{.kind = *variation.norm};
  }
  return {.name = case_name({label, scheme.name(), concat(sizes.m, "x", sizes.n, "x", sizes.k),
                             concat(variation.type)}),
          .problem = problem,
          .input = variation.input,
          .output = variation.output,
          .bias = variation.bias,
          .norm_bias = variation.norm == Norm::Kind::layer,
          .residual = variation.residual,
          .shares_scales = variation.shares_scales,
          .values = variation.values,
          .narrowed = variation.narrowed};
}

}  // namespace

void MatmulTable::add(const std::string& label, const Scheme& scheme, Sizes sizes,
                      const Variation& variation) {
  cases_.push_back(make_case(label, scheme, sizes, variation));
}

void MatmulTable::add_both(const std::string& label, const Scheme& scheme,
                           const Variation& variation) {
  add(label, scheme, {3, 202, 576}, variation);
  add(label, scheme, {100, 202, 576}, variation);
}

void MatmulTable::add_over_experts(const std::string& label, const Scheme& scheme,
                                   const ExpertSizes& sizes, const Variation& variation) {
  const ExpertLoad& load = sizes.load;
  const std::int64_t count = load.tokens * load.slots;
  const std::string routes = concat("experts ", load.rows.size(), " ", label);
  MatmulCase& entry =
      cases_.emplace_back(make_case(variation.gathered ? routes + " gathered" : routes, scheme,
                                    {count, sizes.n, sizes.k}, variation));
  entry.problem.rows = {.count = count,
                        .gathered = variation.gathered,
                        .experts = std::ssize(load.rows),
                        .sources = variation.gathered ? load.tokens : 0};
  entry.expert_rows = load.rows;
}

}  // namespace narrowgauge::test
