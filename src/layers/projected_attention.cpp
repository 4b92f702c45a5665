#include "layers/projected_attention.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/attention_impl.h"
#include "layers/batch_rows.h"
#include "layers/head_widths.h"
#include "layers/row_runs.h"

namespace narrowgauge {
namespace {

HeadWidths widths_of(const Attention& attention) {
  return {attention.heads(), CacheAppend::Parts::all, attention.impl().cache_layer().latent};
}

const AttentionSplit& split_of(const Attention& attention) {
  return attention.impl().core().split();
}

void check_projections(const AttentionProjections& projections, const Attention& attention) {
  const std::string owner = split_of(attention).name("attention: the layer");
  const HeadWidths widths = widths_of(attention);
  split_of(attention).check_output(owner, projections.output);
  widths.check_inputs(owner, out_features_of(projections.inputs));
  widths.check_output(owner, projections.output.in_features());
}

Attention checked_attention(const AttentionOptions& options, const AttentionWeights& weights) {
  Attention attention(options, weights.projections.output.device());
  check_projections(weights.projections, attention);
  if (weights.vision) {
    require(!attention.impl().is_cross(), "attention: cross attention has no vision projections");
    check_projections(*weights.vision, attention);
  }
  return attention;
}

/// Those that give any of the columns `[begin, end)`.
std::vector<Linear> giving(std::span<const Linear> linears, std::int64_t begin, std::int64_t end) {
  std::vector<Linear> chosen;
  std::int64_t column = 0;
  for (const Linear& linear : linears) {
    if (column < end && column + linear.out_features() > begin) {
      chosen.push_back(linear);
    }
    column += linear.out_features();
  }
  return chosen;
}

ProjectionStage input_stage(const Attention& attention, const AttentionWeights& weights) {
  const std::vector<Linear>& inputs = weights.projections.inputs;
  if (attention.impl().is_cross()) {
    return {giving(inputs, 0, widths_of(attention).queries), {}, attention.device()};
  }
  return {inputs, weights.vision ? weights.vision->inputs : std::vector<Linear>(),
          attention.device()};
}

ProjectionStage output_stage(const AttentionWeights& weights) {
  const Linear& output = weights.projections.output;
  return {{output},
          weights.vision ? std::vector{weights.vision->output} : std::vector<Linear>(),
          output.device()};
}

Shape with_columns(Shape shape, std::int64_t columns) {
  shape.back() = columns;
  return shape;
}

Tensor columns_in(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  return tensor.slice(static_cast<int>(tensor.shape().size()) - 1, first, first + count);
}

const Shape& checked_shape(const LayerInput& x, const ProjectionStage& stage,
                           const AttentionBatch& batch) {
  const auto* quantized = std::get_if<QuantizedTensor>(&x);
  const Tensor& values = quantized != nullptr ? quantized->codes : std::get<Tensor>(x);
  check_batch_rows(batch, values.shape(), "attention: the input", {.columns = stage.in_features()});
  return values.shape();
}

void pass_through(Context& context, const LayerInput& input, const CheckedRows& y) {
  const Tensor* x = std::get_if<Tensor>(&input);
  require(x != nullptr && x->dtype() == y.tensor.dtype() && x->shape() == y.tensor.shape(),
          "attention: a layer can only be skipped if x is like y, ", y.tensor.dtype(), " ",
          y.tensor.shape());
  const CheckedRows source = CheckedRows::input(*x, "attention: x", context.device());
  if (source.matrix.data == y.matrix.data && source.matrix.row_bytes == y.matrix.row_bytes) {
    return;
  }
  require(!source.may_overlap(y),
          "attention: when a layer is skipped, y must be x or apart from it");
  const RowCopy copy = {.rows = y.count, .columns = columns_of(*x), .dtype = x->dtype()};
  copy.run(context, source.matrix, nullptr, y.matrix);
}

}  // namespace

ProjectedAttention::ProjectedAttention(const AttentionOptions& options,
                                       const AttentionWeights& weights)
    : attention_(checked_attention(options, weights)),
      input_(input_stage(attention_, weights)),
      output_(output_stage(weights)) {
  const HeadWidths widths = widths_of(attention_);
  if (attention_.impl().is_cross()) {
    encoder_.emplace(giving(weights.projections.inputs, widths.queries, widths.projected()),
                     std::vector<Linear>(), attention_.device());
  }
  if (const std::optional<InnerNorm>& norm = weights.inner_norm) {
    const Norm kind = {.kind = norm->kind, .epsilon = norm->epsilon};
    const std::int64_t all_columns = options.heads.query * options.heads.value_size();
    inner_norm_ =
        SplitNorm({kind, all_columns, norm->tensors}, {options.parallel.tensor, widths.attended},
                  "attention: the inner norm", attention_.device());
  }
}

void ProjectedAttention::forward(Context& context, const AttentionStep& step, const LayerInput& x,
                                 const Tensor& y, const AttentionCallOptions& options) const {
  const DType dtype = y.dtype();
  check_float(dtype, "attention: y");
  attention_.impl().check(context, step, dtype, attention_.impl().forward_parts());
  const Shape& shape = checked_shape(x, input_, step.batch);
  require(y.shape() == with_columns(shape, output_.out_features()),
          "attention: y must have the shape ", with_columns(shape, output_.out_features()),
          ", got ", y.shape());
  const CheckedRows output = CheckedRows::output(y, "attention: y", context.device());
  check_adapters(options.adapters, output.count);
  if (options.skip) {
    pass_through(context, x, output);
    return;
  }

  const Layout parts = layout(output.count, dtype);
  std::byte* scratch = context.impl().scratch(Scratch::model, parts.bytes);
  const auto tensor_at = [&](const ScratchPlan::Part& part, std::int64_t columns) {
    return Tensor::view(part.in(scratch).data, dtype, with_columns(shape, columns),
                        {.device = context.device()});
  };
  const std::optional<VisionRows>& vision = step.batch.impl().extras().vision();

  const Tensor projected = tensor_at(parts.projected, input_.out_features());
  input_.forward(context, {.x = x, .y = projected, .adapters = options.adapters, .vision = vision});

  AttentionInputs inputs = {.queries = columns_in(projected, 0, widths_of(attention_).queries)};
  if (!encoder_) {
    inputs.keys = keys_in(projected);
    inputs.values = values_in(projected);
  }
  Tensor attended = tensor_at(parts.attended, output_.in_features());
  attention_.forward(context, step, inputs, attended);

  if (inner_norm_) {
    inner_norm_->forward(context, {parts.attended.in(scratch), output.count, dtype},
                         parts.normalised.in(scratch));
    attended = tensor_at(parts.normalised, output_.in_features());
  }
  output_.forward(context, {.x = attended, .y = y, .adapters = options.adapters, .vision = vision});
}

void ProjectedAttention::store(Context& context, const AttentionStep& step,
                               const LayerInput& encoded,
                               std::span<const AdaptedRows> adapters) const {
  const ProjectionStage& stage = encoder_.value();
  const DType dtype = step.batch.impl().cache_dtype().value_or(DType::f32);
  attention_.impl().check(context, step, dtype, CacheAppend::Parts::keys_and_values);
  const Shape shape = with_columns(checked_shape(encoded, stage, step.batch), stage.out_features());
  check_adapters(adapters, step.batch.rows());

  const Tensor projected =
      Tensor::view(context.impl().scratch(Scratch::model, dense_bytes(dtype, shape)), dtype, shape,
                   {.device = context.device()});
  stage.forward(context, {.x = encoded, .y = projected, .adapters = adapters, .vision = {}});
  attention_.store(context, step, keys_in(projected), values_in(projected));
}

void ProjectedAttention::prepare(Context& context, const AttentionLimits& limits) const {
  const DType dtype = limits.dtype;
  Preparation preparation(context.impl().hardware());
  attention_.impl().prepare(preparation, context, limits);
  const std::int64_t most_rows = split_of(attention_).most_rows(limits.rows);
  input_.prepare(preparation, most_rows, dtype);
  output_.prepare(preparation, most_rows, dtype);
  preparation.reserve(Scratch::model, layout(most_rows, dtype).bytes);
  if (encoder_) {
    encoder_->prepare(preparation, most_rows, dtype);
    preparation.reserve(Scratch::model, bytes_of(dtype, most_rows * encoder_->out_features()));
  }
  for (std::int64_t rows = 1; rows <= most_rows; ++rows) {
    const RowCopy skip = {.rows = rows, .columns = output_.out_features(), .dtype = dtype};
    preparation.add<Prologue>(skip.problem(/*gathered=*/false));
    if (inner_norm_) {
      inner_norm_->prepare(preparation, rows, dtype);
    }
  }
  preparation.finish(context);
}

ProjectedAttention::Layout ProjectedAttention::layout(std::int64_t rows, DType dtype) const {
  const std::int64_t attended_bytes = bytes_of(dtype, output_.in_features());
  ScratchPlan plan;
  return {.projected = plan.add(rows, bytes_of(dtype, input_.out_features())),
          .attended = plan.add(rows, attended_bytes),
          .normalised = plan.add(inner_norm_ ? rows : 0, attended_bytes),
          .bytes = plan.bytes()};
}

Tensor ProjectedAttention::keys_in(const Tensor& projected) const {
  const HeadWidths widths = widths_of(attention_);
  return columns_in(projected, columns_of(projected) - widths.values - widths.keys, widths.keys);
}

std::optional<Tensor> ProjectedAttention::values_in(const Tensor& projected) const {
  const HeadWidths widths = widths_of(attention_);
  if (widths.values == 0) {
    return std::nullopt;
  }
  return columns_in(projected, columns_of(projected) - widths.values, widths.values);
}

void ProjectedAttention::check_adapters(std::span<const AdaptedRows> adapted,
                                        std::int64_t rows) const {
  const auto is_known = [this](const Adapter& adapter) {
    return input_.owns(adapter) || output_.owns(adapter) || (encoder_ && encoder_->owns(adapter));
  };
  check_runs_cover("attention", adapted, rows);
  for (std::size_t index = 0; index < adapted.size(); ++index) {
    require(std::ranges::all_of(adapted[index].adapters, is_known), "attention: an adapter of run ",
            index, " was built for none of this layer's projections");
  }
}

}  // namespace narrowgauge
