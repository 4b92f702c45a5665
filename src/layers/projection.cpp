#include "layers/projection.h"

#include <algorithm>

#include "core/check.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "layers/arguments.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

/// Under `Math::fast`, MX activations become e4m3 per token, which FP8 tensor cores take.
Scheme scheme_under(Math math, Scheme scheme) {
  const auto is_mx = [](const std::optional<Quantization>& side) {
    return side && side->scale_type == DType::e8m0;
  };
  if (math == Math::fast && is_mx(scheme.weights) && is_mx(scheme.activations)) {
    scheme.activations = Quantization{.element = DType::e4m3};
  }
  return scheme;
}

QuantizedWeight with_scheme(const QuantizedWeight& weight, const Scheme& scheme) {
  return weight.scheme() == scheme ? weight : QuantizedWeight(scheme, weight.tensors());
}

using Release = decltype(ProjectionOptions::release);

void pack_in_bands(const Tensor& floats, const WeightLayout& layout, std::span<std::byte> packed,
                   const Release& release) {
  constexpr std::int64_t kBandElements = std::int64_t{1} << 24;
  const std::int64_t rows = rows_of(floats);
  const std::int64_t step =
      round_up(ceil_div(kBandElements, columns_of(floats)), layout.panel_rows());
  for (std::int64_t first = 0; first < rows; first += step) {
    const QuantizedWeight band({}, {.codes = floats.slice(0, first, std::min(first + step, rows))});
    const std::int64_t bytes = layout.packed_bytes(spec_of(band));
    layout.pack(band, packed.first(bytes));
    packed = packed.subspan(bytes);
    release(band.codes());
  }
}

Tensor pack(const QuantizedWeight& weight, Device device, const Release& release) {
  const WeightLayout& layout = backend_of(device.kind).layout;
  const Shape bytes = {layout.packed_bytes(spec_of(weight))};
  if (device.is_host()) {
    Tensor packed = allocate_on(device, DType::u8, bytes);
    if (release && !weight.scheme().weights && layout.panel_rows() > 0) {
      pack_in_bands(weight.codes(), layout, bytes_in(packed), release);
    } else {
      layout.pack(weight, bytes_in(packed));
    }
    return packed;
  }
  const Tensor staged = Tensor::allocate(DType::u8, bytes);
  layout.pack(weight, bytes_in(staged));
  return upload(staged, device);
}

std::optional<Tensor> upload_any(const std::optional<Tensor>& tensor, Device device) {
  return tensor ? std::optional(upload(*tensor, device)) : std::nullopt;
}

/// An fp32 copy on the device of a float vector on the host.
std::optional<Tensor> upload_vector(const std::optional<Tensor>& vector, std::string_view what,
                                    std::int64_t length, Device device) {
  if (!vector) {
    return std::nullopt;
  }
  require(vector->device().is_host(), what, " must be on the host, got ", vector->device());
  require(is_float(vector->dtype()) && vector->shape() == Shape{length}, what,
          " must be float32, float16 or bfloat16 of shape ", Shape{length}, ", got ",
          vector->dtype(), " ", vector->shape());
  return upload(convert(*vector, DType::f32), device);
}

/// In fp32, and in the order of the packed weight's columns.
std::optional<Tensor> ordered_multipliers(const WeightRemainder& remainder) {
  if (!remainder.input_multipliers) {
    return std::nullopt;
  }
  Tensor original = convert(*remainder.input_multipliers, DType::f32);
  if (!remainder.column_order) {
    return original;
  }
  Tensor ordered = Tensor::allocate(DType::f32, remainder.column_order->shape());
  const auto* order = static_cast<const std::int32_t*>(remainder.column_order->data());
  const auto* source = static_cast<const float*>(original.data());
  for (std::int64_t column = 0; column < ordered.elements(); ++column) {
    static_cast<float*>(ordered.data())[column] = order[column] < 0 ? 0 : source[order[column]];
  }
  return ordered;
}

/// Broadcast or reversed rows are beyond a GPU's bulk copies, like unaligned ones.
bool has_aligned_rows(const Matrix& matrix, DType dtype, std::int64_t columns) {
  return matrix.is_aligned() && matrix.row_bytes >= bytes_of(dtype, columns);
}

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

WeightSpec packed_spec(const WeightSpec& spec, Math math) {
  WeightSpec changed = spec;
  changed.scheme = scheme_under(math, spec.scheme);
  return canonical(changed);
}

Projection::Projection(const QuantizedWeight& weight, Device device,
                       const ProjectionOptions& options)
    : Projection(canonical(with_scheme(weight, scheme_under(options.math, weight.scheme()))),
                 device, options) {
  spec_.scheme = weight.scheme();
}

Projection::Projection(const CanonicalWeight& canonical, Device device,
                       const ProjectionOptions& options)
    : spec_(canonical.remainder.spec),
      packed_spec_(canonical.spec()),
      remainder_(canonical.remainder),
      epilogue_(options.epilogue),
      kernel_(options.kernel),
      math_(options.math),
      limits_(options.limits),
      packed_(pack(canonical.weight, device, options.release)),
      bias_(upload_vector(options.bias, "Linear: the bias", spec_.n, device)),
      column_order_(upload_any(remainder_.column_order, device)),
      multipliers_(upload_any(ordered_multipliers(remainder_), device)),
      weight_sums_(upload_any(remainder_.weight_sums, device)),
      channel_offsets_(upload_any(remainder_.channel_offsets, device)) {
  require(!epilogue_.gated || spec_.n % 2 == 0, "Linear: gating needs an even N, got ", spec_.n);
  if (options.norm) {
    norm_ = options.norm->norm;
    norm_weight_ = upload_vector(options.norm->weight, "norm: the weight", spec_.k, device);
    norm_bias_ = upload_vector(options.norm->bias, "norm: the bias", spec_.k, device);
  }
  if (packed_spec_.scheme.activations) {
    constexpr float kOne = 1;
    const Tensor one = Tensor::view(&kOne, DType::f32, {1});
    unit_scale_ = upload(one, device);
    unit_code_ = upload(convert(one, DType::i8), device);
  }
}

QuantizedWeight Projection::unpack() const {
  const Tensor packed = device().is_host() ? packed_ : transfer(packed_, Device::cpu());
  const WeightLayout& layout = backend_of(device().kind).layout;
  return with_scheme(restore(layout.unpack(packed_spec_, bytes_in(packed)), remainder_),
                     spec_.scheme);
}

std::optional<Tensor> Projection::host_bias() const {
  return bias_ ? std::optional(transfer(*bias_, Device::cpu())) : std::nullopt;
}

std::vector<float> Projection::row_values(std::int64_t row) const {
  const WeightLayout& layout = backend_of(device().kind).layout;
  const QuantizedWeight weight = layout.unpack_row(packed_spec_, bytes_in(packed_), row);
  const std::optional<Quantization>& format = weight.scheme().weights;
  return format ? RowDecoder(*format, weight.tensors()).values(0) : load_row(weight.codes(), 0);
}

Projection Projection::clone() const {
  Projection copy = *this;
  copy.packed_ = transfer(packed_, device());
  return copy;
}

Projection Projection::sibling(const QuantizedWeight& weight) const {
  Projection other(weight, device());
  other.norm_ = norm_;
  other.norm_weight_ = norm_weight_;
  other.norm_bias_ = norm_bias_;
  return other;
}

Matmul::Problem Projection::problem(const CallShape& shape) const {
  return {.rows = shape.rows,
          .weight = packed_spec_,
          .input = shape.input,
          .norm = norm_,
          .epilogue = epilogue_,
          .output = shape.output,
          .math = math_,
          .column_map = {.strided = shape.strided,
                         .reordered_from = column_order_ ? std::optional(spec_.k) : std::nullopt,
                         .multiplied = multipliers_.has_value()},
          .static_scale = packed_spec_.scheme.activations && remainder_.input_scale,
          .limits = limits_};
}

KernelChoice Projection::explain(const CallShape& shape, const Hardware& hardware) const {
  Matmul::Problem call = problem(shape);
  call.input_aligned = Matrix{.row_bytes = bytes_of(shape.input, spec_.k)}.is_aligned();
  return choose<Matmul>(call, hardware, kernel_);
}

Matmul::Problem Projection::quantized_problem(std::int64_t rows, DType output) const {
  return problem({.rows = {.count = rows}, .output = output}).after_prologue();
}

std::optional<InputForm> Projection::input_form() const {
  const Prologue::Problem prologue = problem({}).prologue();
  if (!prologue.quantization || prologue.norm || prologue.column_map != ColumnMap{}) {
    return std::nullopt;
  }
  InputForm form = {.format = {.quantization = *prologue.quantization},
                    .options = {},
                    .needs_sums = prologue.sums.has_value()};
  if (remainder_.input_scale) {
    form.options.scale =
        StaticScale{.value = *remainder_.input_scale, .zero_point = remainder_.input_zero_point};
  }
  return form;
}

void Projection::forward(Context& context, const CallShape& shape,
                         const CallOperands& operands) const {
  check_context(context);
  Matmul::Problem call = problem(shape);
  call.input_aligned = !shape.strided && has_aligned_rows(operands.input, shape.input, spec_.k);
  const Input input = {.values = operands.input,
                       .gather = operands.gather,
                       .norm_weight = data_of<float>(norm_weight_),
                       .norm_bias = data_of<float>(norm_bias_),
                       .column_bytes = operands.column_bytes,
                       .order = data_of<std::int32_t>(column_order_),
                       .multipliers = data_of<float>(multipliers_),
                       .given = {.value = remainder_.input_scale.value_or(1),
                                 .zero_point = remainder_.input_zero_point}};
  multiply(context, call,
           {.input = input, .residual = operands.residual, .output = operands.output});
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
  } else if (!has_aligned_rows(values, call.input, spec_.k)) {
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
          .group_stride = call.token_group_columns() != 0 ? 1 : 0,
          .sums = channel_offsets_ ? widen(input.sums.value()) : nullptr};
}

void Projection::check_context(const Context& context) const {
  require(context.device() == device(), "forward: the layer was built for ", device(),
          ", but the context is on ", context.device());
}

void Projection::check_output(DType output) const {
  if (output == DType::i32) {
    if (packed_spec_.code_operand() != DType::i8) {
      throw InvalidArgument(
          concat("Linear: int32 output needs int8 activations and weights that give integer sums, "
                 "got scheme ",
                 spec_.scheme.name()));
    }
    require(!bias_, "Linear: int32 output is the unscaled sums, so the layer must have no bias");
  }
}

void Projection::multiply(Context& context, const Matmul::Problem& call,
                          Matmul::Operands operands) const {
  check_output(call.output);
  operands.weight = static_cast<const std::byte*>(packed_.data());
  operands.weight_sums = data_of<std::int32_t>(weight_sums_);
  operands.channel_offsets = data_of<float>(channel_offsets_);
  operands.bias = data_of<float>(bias_);
  run<Matmul>(context, call, operands, kernel_);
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
      preparation.add<Matmul>(call, kernel_);
    }
    Matmul::Problem transposed = call;
    transposed.column_map.strided = true;
    preparation.add<Matmul>(transposed, kernel_);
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
