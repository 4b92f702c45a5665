#include "layers/stream_norm.h"

#include <string_view>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/parameters.h"

namespace narrowgauge {

StreamNorm::StreamNorm(const InputNorm& norm, std::int64_t columns, Device device) {
  constexpr std::string_view kWhat = "joint attention: an input norm";
  if (!norm.groups) {
    const Norm layer_norm = {.kind = NormKind::layer, .epsilon = norm.epsilon};
    of_rows_ = RowNorm({layer_norm, columns, norm.tensors}, kWhat, device);
    return;
  }
  const std::int64_t groups = *norm.groups;
  require(groups >= 1 && columns % groups == 0, kWhat, "'s groups must divide the ", columns,
          " channels, got ", groups);
  check_epsilon(norm.epsilon, kWhat);
  of_groups_ = {
      .batch = {}, .groups = groups, .group_columns = columns / groups, .epsilon = norm.epsilon};
  const NormTensors tensors = {.weight = norm.tensors.weight.value_or(filled(columns, 1)),
                               .bias = norm.tensors.bias.value_or(filled(columns, 0))};
  group_tensors_ = upload(tensors, kWhat, {columns}, device);
}

void StreamNorm::check(const BatchShape& shape) const {
  require(of_rows_ || shape.max_new_tokens <= GroupNorm::kMaxValues / of_groups_.group_columns,
          "joint attention: a group of an input norm may hold 2^30 values, got ",
          shape.max_new_tokens, " tokens of ", of_groups_.group_columns, " channels");
}

void StreamNorm::forward(Context& context, const LayerBatch& batch, const Activations& input,
                         const Matrix& output) const {
  if (of_rows_) {
    of_rows_->forward(context, input, output);
    return;
  }
  run<GroupNorm>(context, group_problem(batch.traits.shape, input.dtype),
                 {.first_token = batch.tables.first_token,
                  .input = input.values,
                  .weight = data_of<float>(group_tensors_.weight),
                  .bias = data_of<float>(group_tensors_.bias),
                  .output = output});
}

void StreamNorm::prepare(Preparation& preparation, const AttentionLimits& limits) const {
  if (of_rows_) {
    of_rows_->prepare(preparation, limits.rows, limits.dtype);
    return;
  }
  const BatchShape largest = {
      .sequences = limits.sequences, .tokens = limits.rows, .max_new_tokens = limits.rows};
  preparation.add<GroupNorm>(group_problem(largest, limits.dtype));
}

GroupNorm::Problem StreamNorm::group_problem(const BatchShape& shape, DType dtype) const {
  GroupNorm::Problem problem = of_groups_;
  problem.batch = shape;
  problem.dtype = dtype;
  return problem;
}

}  // namespace narrowgauge
