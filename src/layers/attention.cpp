#include "narrowgauge/attention.h"

#include <string>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/attention_impl.h"
#include "layers/batch_rows.h"

namespace narrowgauge {
namespace {

/// Checks the tensors of one call.
class HeadArguments {
 public:
  HeadArguments(const Attention::Impl& layer, const AttentionBatch& batch, DType dtype)
      : layer_(layer),
        heads_(layer.core().projected_heads()),
        rows_{batch, dtype, layer.device()} {}

  [[nodiscard]] Matrix queries(const Tensor& tensor) const {
    return input(tensor, "attention: the queries", {heads_.query, heads_.size});
  }

  [[nodiscard]] Matrix keys(const std::optional<Tensor>& tensor) const {
    require(tensor.has_value(), "attention: the layer needs keys, but got none");
    return input(tensor.value(), "attention: the keys", {heads_.key_value, heads_.size});
  }

  [[nodiscard]] Matrix values(const std::optional<Tensor>& tensor) const {
    if (layer_.cache_layer().latent) {
      require(!tensor, "attention: a latent layer finds its values in the keys, and takes none");
      return {};
    }
    require(tensor.has_value(), "attention: the layer needs values, but got none");
    return input(tensor.value(), "attention: the values", {heads_.key_value, heads_.value_size()});
  }

  [[nodiscard]] CheckedRows output(const Tensor& tensor) const {
    constexpr std::string_view kWhat = "attention: the output";
    return CheckedRows::output(flat(tensor, kWhat, {heads_.query, heads_.value_size()}), kWhat,
                               layer_.device());
  }

  [[nodiscard]] Matrix log_sums(const Tensor& tensor, const CheckedRows& output) const {
    constexpr std::string_view kWhat = "attention: the log-sums";
    check_batch_rows(rows_.batch, tensor.shape(), kWhat, {.columns = heads_.query});
    check_array(tensor, kWhat, layer_.device(), DType::f32, tensor.shape());
    const CheckedRows rows = CheckedRows::input(tensor, kWhat, layer_.device());
    require(!rows.may_overlap(output), kWhat, " must not overlap the output");
    return {.data = rows.matrix.data, .row_bytes = bytes_of(DType::f32, heads_.query)};
  }

 private:
  struct Columns {
    std::int64_t heads = 0;
    std::int64_t size = 0;
  };

  [[nodiscard]] Matrix input(const Tensor& tensor, std::string_view what, Columns columns) const {
    return CheckedRows::input(flat(tensor, what, columns), what, layer_.device()).matrix;
  }

  /// As `[..., heads x size]`.
  [[nodiscard]] Tensor flat(const Tensor& tensor, std::string_view what, Columns columns) const {
    const RowShape row = {.columns = columns.heads * columns.size, .heads = columns.heads};
    rows_.check(tensor, what, row);
    const bool is_flat = columns_of(tensor) == row.columns;
    return is_flat ? tensor : merge_axes(tensor, what, std::ssize(tensor.shape()) - 2);
  }

  const Attention::Impl& layer_;
  const Heads& heads_;
  BatchRows rows_;
};

}  // namespace

Attention::Attention(const AttentionOptions& options, Device device)
    : impl_(std::make_shared<const Impl>(options, device)) {}

Device Attention::device() const {
  return impl_->device();
}

const Heads& Attention::heads() const {
  return impl_->core().projected_heads();
}

CacheLayer Attention::cache_layer() const {
  return impl_->cache_layer();
}

void Attention::forward(Context& context, const AttentionStep& step, const AttentionInputs& inputs,
                        const Tensor& output, const std::optional<Tensor>& log_sums) const {
  const DType dtype = inputs.queries.dtype();
  check_float(dtype, "attention: the queries");
  AttentionCall::Form form = impl_->check(context, step, dtype, impl_->forward_parts());

  const HeadArguments arguments(*impl_, step.batch, dtype);
  AttentionRows rows = {.queries = arguments.queries(inputs.queries)};
  if (impl_->is_cross()) {
    require(!inputs.keys && !inputs.values,
            "attention: cross attention reads the keys and values that `store` has cached, and "
            "takes none");
  } else {
    rows.keys = arguments.keys(inputs.keys);
    rows.values = arguments.values(inputs.values);
  }
  const CheckedRows output_rows = arguments.output(output);
  rows.output = output_rows.matrix;
  form.aligned = rows.output.is_aligned();
  if (log_sums) {
    rows.log_sums = arguments.log_sums(*log_sums, output_rows);
    form.log_sums = true;
  }
  impl_->run(context, step, form, rows);
}

void Attention::forward(Context& context, const AttentionStep& step, const AttentionInputs& inputs,
                        const QuantizedTensor& output, const QuantizeOptions& options) const {
  const DType dtype = inputs.queries.dtype();
  const Shape& shape = output.codes.shape();
  const std::int64_t columns = heads().query * heads().value_size();
  check_float(dtype, "attention: the queries");
  check_batch_rows(step.batch, shape, "attention: a quantized output", {.columns = columns});

  const Tensor floats =
      Tensor::view(context.impl().scratch(Scratch::parts, dense_bytes(dtype, shape)), dtype, shape,
                   {.device = context.device()});
  forward(context, step, inputs, floats);
  quantize(context, floats, output, options);
}

void Attention::store(Context& context, const AttentionStep& step, const Tensor& keys,
                      const std::optional<Tensor>& values) const {
  check_float(keys.dtype(), "attention: the keys");
  const AttentionCall::Form form =
      impl_->check(context, step, keys.dtype(), CacheAppend::Parts::keys_and_values);
  const HeadArguments arguments(*impl_, step.batch, keys.dtype());
  impl_->run(context, step, form,
             {.keys = arguments.keys(keys), .values = arguments.values(values)});
}

void Attention::prepare(Context& context, const AttentionLimits& limits) const {
  Preparation preparation(context.impl().hardware());
  impl_->prepare(preparation, context, limits);
  preparation.finish(context);
}

}  // namespace narrowgauge
