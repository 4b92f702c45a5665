#include "narrowgauge/adapter.h"

#include <algorithm>

#include "core/check.h"
#include "layers/activations.h"
#include "layers/arguments.h"
#include "layers/linear_impl.h"
#include "layers/row_pass.h"
#include "layers/row_runs.h"

namespace narrowgauge {
namespace {

LowRankUpdate build_update(const Projection& base, const std::vector<AdapterPart>& parts) {
  const AdapterWeights weights = stack_parts(base, parts);
  return {base, weights, kept_type(parts, base.device())};
}

const Adapter::Impl* adapter_of(const AdapterRun& run) {
  return run.adapter ? &run.adapter->impl() : nullptr;
}

/// Adds the dequantizing of every input that a layer with this form takes.
void prepare_dequantize(Preparation& preparation, BlockView view) {
  preparation.reserve(Scratch::adapted, view.outer * aligned_row_bytes(view.values, view.axis));
  Quantization& format = view.quantization;
  if (!is_float(format.scale_type)) {
    for (const ScaleLayout layout :
         {ScaleLayout::row_major, ScaleLayout::swizzled_128x4, ScaleLayout::swizzled_8x4}) {
      view.scale_layout = layout;
      preparation.add<BlockDequantize>(view);
    }
    return;
  }
  for (const DType scale_type : {DType::f32, DType::f16, DType::bf16}) {
    format.scale_type = scale_type;
    format.block.rows = 1;
    preparation.add<BlockDequantize>(view);
    if (format.block.columns == Block::kWhole) {
      format.block.rows = Block::kWhole;
      preparation.add<BlockDequantize>(view);
    }
  }
}

}  // namespace

Adapter::Adapter(const Linear& layer, const std::vector<AdapterPart>& parts)
    : impl_(std::make_shared<const Impl>(
          Impl{.layer = layer, .update = build_update(layer.impl().projection, parts)})) {}

void Adapter::prepare(Context& context, std::int64_t max_rows, DType dtype,
                      std::optional<DType> output_dtype) const {
  const Linear& layer = impl_->layer;
  const DType output = output_dtype.value_or(dtype);
  check_float(dtype, "prepare: the type of x");
  check_float(output, "prepare: with an adapter, the type of y");
  require(context.device() == layer.device(), "prepare: the adapter was built for ", layer.device(),
          ", but the context is on ", context.device());
  Preparation preparation(context.impl().hardware());
  impl_->update.prepare_all(preparation,
                            {.rows = {.count = max_rows}, .input = dtype, .output = output});
  if (const std::optional<InputForm> form = layer.input_form()) {
    impl_->update.prepare_all(preparation, dense_call(max_rows, output));
    prepare_dequantize(preparation, {.outer = max_rows,
                                     .axis = layer.in_features(),
                                     .values = output,
                                     .quantization = form->format.quantization});
  }
  preparation.finish(context);
}

void check_adapters(const Linear& layer, std::span<const AdapterRun> runs, std::int64_t rows,
                    DType output) {
  check_runs_cover("Linear", runs, rows);
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const AdapterRun& run = runs[index];
    if (run.adapter) {
      require(&run.adapter->impl().layer.impl() == &layer.impl(), "Linear: the adapter of run ",
              index, " was built for another layer");
      check_float(output, "Linear: with an adapter, y");
    }
  }
}

void apply_adapters(Context& context, std::span<const AdapterRun> runs, CallShape shape,
                    const CallOperands& operands) {
  CallOperands rest = operands;
  for (auto run = runs.begin(); run != runs.end();) {
    // Neighbours with one adapter share its launches.
    const Adapter::Impl* adapter = adapter_of(*run);
    for (shape.rows.count = 0; run != runs.end() && adapter_of(*run) == adapter; ++run) {
      shape.rows.count += run->rows;
    }
    if (adapter != nullptr) {
      adapter->update.apply(context, shape, rest);
    }
    rest.input.data = rest.input.row(shape.rows.count);
    rest.output.data = rest.output.row(shape.rows.count);
  }
}

void apply_adapters(Context& context, std::span<const AdapterRun> runs, const QuantizedTensor& x,
                    DType output_type, const Matrix& output) {
  if (std::ranges::none_of(runs, adapter_of)) {
    return;
  }
  const BlockView view = block_view(x, output_type);
  const std::int64_t row_bytes = aligned_row_bytes(output_type, view.axis);
  const Matrix values = {context.impl().scratch(Scratch::adapted, view.outer * row_bytes),
                         row_bytes};
  run<BlockDequantize>(context, view,
                       {.codes = as_matrix(x.codes, "Linear: the codes of x"),
                        .scales = x.scales.data(),
                        .zeros = data_of<std::int32_t>(x.zeros),
                        .outer_scales = data_of<float>(x.outer_scales),
                        .values = values});
  apply_adapters(context, runs, dense_call(view.outer, output_type),
                 {.input = values, .output = output});
}

}  // namespace narrowgauge
