#include "layers/projection.h"

#include <utility>

#include "core/check.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "formats/selection.h"
#include "layers/arguments.h"
#include "layers/parameters.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

/// Whether a format has one-byte block scales, which go into its expanded codes.
bool expands_with_scales(const Quantization& format) {
  return bit_width(format.scale_type) == 8;
}

/// Input as it is expanded: the scale of a token or of the tensor is left to the product.
BlockView expansion_of(const Matmul::Problem& call, ScaleLayout layout) {
  Quantization quantization = call.weight.scheme.activations.value();
  quantization.outer_block.reset();
  return {.outer = call.rows.count,
          .axis = call.weight.k,
          .values = DType::bf16,
          .quantization = quantization,
          .scale_layout = layout};
}

std::int64_t scales_per_token(const Matmul::Problem& call) {
  const std::int64_t group = call.token_group_columns();
  return group != 0 ? ceil_div(call.weight.k, group) : 1;
}

/// Room for every token's scales and its sum.
std::int64_t term_count(const Matmul::Problem& call) {
  return call.rows.count * (scales_per_token(call) + 1);
}

CodeRows code_rows_of(const Matmul::Problem& call) {
  return {.count = call.rows.count, .columns = call.weight.k, .element = call.input};
}

}  // namespace

Projection::Projection(const QuantizedWeight& weight, Device device,
                       const ProjectionOptions& options)
    : Projection(PackedWeights::single({.given = {.weight = weight, .bias = options.bias},
                                        .math = options.math,
                                        .allocator = options.allocator,
                                        .release = options.release},
                                       device),
                 options) {}

Projection::Projection(PackedWeights weights, const ProjectionOptions& options)
    : weights_(std::move(weights)),
      epilogue_(options.epilogue),
      kernel_(options.kernel),
      math_(options.math),
      limits_(options.limits),
      split_(options.split) {
  require(!epilogue_.gated || spec().n % 2 == 0, "Linear: gating needs an even N, got ", spec().n);
  if (options.norm) {
    norm_ = options.norm->norm;
    norm_weight_ = upload_vector(options.norm->weight, "norm: the weight", spec().k, device());
    norm_bias_ = upload_vector(options.norm->bias, "norm: the bias", spec().k, device());
  }
  if (weights_.spec.scheme.activations) {
    constexpr float kOne = 1;
    const Tensor one = Tensor::view(&kOne, DType::f32, {1});
    unit_scale_ = upload(one, device());
    unit_code_ = upload(convert(one, DType::i8), device());
  }
  settle_split();
}

void Projection::settle_split() {
  if (!split_ || !scales_span_rows(weights_.spec.scheme, problem({}).static_scale)) {
    return;
  }
  require(!weights_.column_order || !weights_.multipliers, "tensor parallel: cannot split the ",
          spec().k, " inputs of a weight in scheme ", spec().scheme.name(),
          " that both reorders and multiplies them");
  // They multiply the sum of a whole row.
  if (weights_.channel_offsets && !split_->is_first()) {
    weights_.channel_offsets =
        upload(zero_filled(DType::f32, weights_.channel_offsets->shape()), device());
  }
}

QuantizedWeight Projection::unpack() const {
  const Tensor packed =
      device().is_host() ? weights_.packed : transfer(weights_.packed, Device::cpu());
  const WeightLayout& layout = backend_of(device().kind).layout;
  return restore(layout.unpack(weights_.spec, bytes_in(packed)), weights_.remainder);
}

std::optional<Tensor> Projection::host_bias() const {
  return weights_.bias ? std::optional(transfer(*weights_.bias, Device::cpu())) : std::nullopt;
}

std::vector<float> Projection::row_values(std::int64_t row) const {
  const WeightLayout& layout = backend_of(device().kind).layout;
  const QuantizedWeight weight = layout.unpack_row(weights_.spec, bytes_in(weights_.packed), row);
  const std::optional<Quantization>& format = weight.scheme().weights;
  return format ? RowDecoder(*format, weight.tensors()).values(0) : load_row(weight.codes(), 0);
}

Projection Projection::clone() const {
  Projection copy = *this;
  copy.weights_.packed = transfer(weights_.packed, device());
  return copy;
}

Projection Projection::sibling(const QuantizedWeight& weight) const {
  Projection other(weight, device(), {.split = split_});
  other.norm_ = norm_;
  other.norm_weight_ = norm_weight_;
  other.norm_bias_ = norm_bias_;
  return other;
}

Matmul::Problem Projection::problem(const CallShape& shape) const {
  return {.rows = shape.rows,
          .weight = weights_.spec,
          .input = shape.input,
          .norm = shape.skips_norm ? std::nullopt : norm_,
          .epilogue = shape.skips_activation ? Epilogue{} : epilogue_,
          .output = shape.output,
          .math = math_,
          .column_map = {.strided = shape.strided,
                         .reordered_from =
                             weights_.column_order ? std::optional(spec().k) : std::nullopt,
                         .multiplied = weights_.multipliers.has_value()},
          .static_scale = weights_.spec.scheme.activations && weights_.remainder.input_scale,
          .limits = limits_,
          .prologue_by_expert = weights_.prologue_by_expert};
}

Matmul::Problem Projection::own_product(const CallShape& shape) const {
  return split_ ? split_->own_product(problem(shape)) : problem(shape);
}

KernelChoice Projection::explain(const CallShape& shape, const Hardware& hardware) const {
  Matmul::Problem call = own_product(shape);
  call.input_aligned =
      call.input_quantized() || Matrix{.row_bytes = bytes_of(shape.input, spec().k)}.is_aligned();
  return choose<Matmul>(call, hardware, kernel_);
}

bool Projection::stages_input(const CallShape& shape, const Hardware& hardware) const {
  return narrowgauge::stages_input(problem(shape), hardware, kernel_);
}

Matmul::Problem Projection::quantized_problem(std::int64_t rows, DType output) const {
  return problem({.rows = {.count = rows}, .output = output}).after_prologue();
}

std::optional<InputForm> Projection::input_form() const {
  const Prologue::Problem prologue = problem({}).prologue();
  if (split_ || !prologue.quantization || prologue.norm || prologue.column_map != ColumnMap{}) {
    return std::nullopt;
  }
  InputForm form = {.format = {.quantization = *prologue.quantization},
                    .options = {},
                    .needs_sums = prologue.sums.has_value()};
  if (weights_.remainder.input_scale) {
    form.options.scale = StaticScale{.value = *weights_.remainder.input_scale,
                                     .zero_point = weights_.remainder.input_zero_point};
  }
  return form;
}

void Projection::forward(Context& context, const CallShape& shape,
                         const CallOperands& operands) const {
  check_context(context);
  Matmul::Problem call = problem(shape);
  call.input_aligned = !shape.strided && has_aligned_rows(operands.input, shape.input, spec().k);
  const Input input = {.values = operands.input,
                       .gather = operands.gather,
                       .norm_weight = call.norm ? data_of<float>(norm_weight_) : nullptr,
                       .norm_bias = call.norm ? data_of<float>(norm_bias_) : nullptr,
                       .column_bytes = operands.column_bytes,
                       .order = data_of<std::int32_t>(weights_.column_order),
                       .multipliers = data_of<float>(weights_.multipliers),
                       .given = {.pointer = data_of<float>(weights_.input_scales),
                                 .value = weights_.remainder.input_scale.value_or(1),
                                 .zero_point = weights_.remainder.input_zero_point},
                       .row_experts = call.prologue_by_expert ? operands.row_experts : nullptr};
  multiply(context, call,
           {.input = input,
            .residual = operands.residual,
            .output = operands.output,
            .ranges = operands.ranges});
}

void Projection::forward(Context& context, const QuantizedTensor& input, DType output_type,
                         const Matrix& output) const {
  check_context(context);
  const Matmul::Problem call = quantized_problem(rows_of(input.codes), output_type);
  Matrix values = as_matrix(input.codes, "Linear: the codes of x");
  if (call.input_expanded) {
    const bool with_scales = expands_with_scales(input.format.quantization);
    values = expand(context, expansion_of(call, input.format.scale_layout), values,
                    with_scales ? input.scales.data() : nullptr);
  } else if (!has_aligned_rows(values, call.input, spec().k)) {
    values = align(context, code_rows_of(call), values);
  }
  const TokenScales scales = token_scales(context, call, input);
  multiply(context, call, {.input = {.values = values}, .input_scales = scales, .output = output});
}

TokenScales Projection::token_scales(Context& context, const Matmul::Problem& call,
                                     const QuantizedTensor& input) const {
  const Quantization& format = input.format.quantization;
  if (expands_with_scales(format)) {
    const bool per_token = format.outer_block && format.outer_block->rows != Block::kWhole;
    return {.scales = data_of<float>(format.outer_block ? input.outer_scales : unit_scale_),
            .token_stride = per_token ? 1 : 0};
  }
  TermWidener widen(context, term_count(call), unit_code_.value());
  return {.scales = widen(input.scales),
          .zeros = data_of<std::int32_t>(input.zeros),
          .token_stride = format.block.rows == Block::kWhole ? 0 : scales_per_token(call),
          .sums = weights_.channel_offsets ? widen(input.sums.value()) : nullptr};
}

void Projection::check_context(const Context& context) const {
  require(context.device() == device(), "forward: the layer was built for ", device(),
          ", but the context is on ", context.device());
}

void Projection::check_output(DType output) const {
  if (output == DType::i32) {
    require(!split_, "Linear: with input ranks y must be float32, float16 or bfloat16, got int32");
    if (weights_.spec.code_operand() != DType::i8) {
      throw InvalidArgument(
          concat("Linear: int32 output needs int8 activations and weights that give integer sums, "
                 "got scheme ",
                 spec().scheme.name()));
    }
    require(!weights_.bias,
            "Linear: int32 output is the unscaled sums, so the layer must have no bias");
  }
}

void Projection::multiply(Context& context, const Matmul::Problem& call,
                          Matmul::Operands operands) const {
  check_output(call.output);
  operands.weight = static_cast<const std::byte*>(weights_.packed.data());
  operands.expert_bytes = call.rows.experts != 0 ? columns_of(weights_.packed) : 0;
  operands.weight_sums = data_of<std::int32_t>(weights_.weight_sums);
  operands.channel_offsets = data_of<float>(weights_.channel_offsets);
  operands.bias = data_of<float>(weights_.bias);
  if (split_) {
    split_->run(context, call, operands, kernel_);
  } else {
    run<Matmul>(context, call, operands, kernel_);
  }
}

void Projection::prepare_call(Preparation& preparation, const Matmul::Problem& call) const {
  if (split_) {
    split_->prepare(preparation, call, kernel_);
  } else {
    preparation.add<Matmul>(call, kernel_);
  }
}

void Projection::prepare(Preparation& preparation, const CallShape& largest) const {
  require(0 <= largest.rows.count && largest.rows.count <= Preparation::kMaxRows,
          "prepare: the number of rows must be 0 to ", Preparation::kMaxRows, ", got ",
          largest.rows.count);
  check_output(largest.output);
  const bool takes_quantized = input_form().has_value();
  Matmul::Problem call = problem(largest);
  if (takes_quantized && !expands_with_scales(call.weight.scheme.activations.value())) {
    TermWidener::prepare(preparation, term_count(call));
  }
  for (; call.rows.count > 0; --call.rows.count) {
    for (const bool aligned : {true, false}) {
      call.input_aligned = aligned;
      prepare_call(preparation, call);
    }
    Matmul::Problem transposed = call;
    transposed.column_map.strided = true;
    prepare_call(preparation, transposed);
    if (takes_quantized) {
      prepare_quantized(preparation, call.rows.count, call.output);
    }
  }
}

void Projection::prepare_quantized(Preparation& preparation, std::int64_t rows,
                                   DType output) const {
  const Matmul::Problem call = quantized_problem(rows, output);
  preparation.add<Matmul>(call, kernel_);
  if (!expands_with_scales(call.weight.scheme.activations.value())) {
    call.input_expanded ? prepare_expand(preparation, expansion_of(call, ScaleLayout::row_major))
                        : prepare_align(preparation, code_rows_of(call));
    return;
  }
  for (const ScaleLayout layout :
       {ScaleLayout::row_major, ScaleLayout::swizzled_128x4, ScaleLayout::swizzled_8x4}) {
    prepare_expand(preparation, expansion_of(call, layout));
  }
}

}  // namespace narrowgauge
