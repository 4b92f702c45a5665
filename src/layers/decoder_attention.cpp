#include "layers/decoder_attention.h"

#include <cstdint>
#include <utility>

#include "core/check.h"

namespace narrowgauge {

DecoderAttention::DecoderAttention(FusedProjection qkv, ResidualProjection output,
                                   const AttentionOptions& options)
    : qkv_(std::move(qkv)), output_(std::move(output)), core_(options, qkv_.device()) {
  const Heads& heads = core_.projected_heads();
  const Shape expected_qkv = {(heads.query + 2 * heads.key_value) * heads.size,
                              qkv_.input_columns()};
  const Shape expected_output = {qkv_.input_columns(), heads.query * heads.size};
  const Shape qkv_shape = {qkv_.output_columns(), qkv_.input_columns()};
  const Shape output_shape = {output_.output_columns(), output_.input_columns()};
  require(qkv_shape == expected_qkv && output_shape == expected_output,
          "attention: the heads need weights of ", expected_qkv, " and ", expected_output,
          ", but they are ", qkv_shape, " and ", output_shape);
}

DecoderAttention DecoderAttention::clone() const {
  DecoderAttention copy = *this;
  copy.qkv_ = qkv_.clone();
  copy.output_ = output_.clone();
  return copy;
}

DecoderAttention::Mixing DecoderAttention::mix(Context& context, const Activations& hidden,
                                               const LayerBatch& batch) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  const std::int64_t qkv_bytes = aligned_row_bytes(hidden.dtype, qkv_.output_columns());
  const std::int64_t mixed_bytes = aligned_row_bytes(hidden.dtype, output_.input_columns());
  std::byte* scratch =
      context.impl().scratch(Scratch::layer, hidden.rows * (qkv_bytes + mixed_bytes));
  const Matrix qkv = {scratch, qkv_bytes};
  const Matrix mixed = {qkv.row(hidden.rows), mixed_bytes};
  const Heads& heads = core_.projected_heads();
  const auto from_head = [&](std::int64_t head) {
    return Matrix{qkv.data + bytes_of(hidden.dtype, head * heads.size), qkv_bytes};
  };
  const Matrix keys = from_head(heads.query);
  const Matrix values = from_head(heads.query + heads.key_value);

  qkv_.forward(context, call, {.input = hidden.values, .output = qkv});
  core_.mix(
      context, batch, hidden.dtype,
      {.queries = qkv, .keys = keys, .values = values, .prepared_queries = qkv, .output = mixed});
  return {.keys = keys, .values = values, .mixed = mixed};
}

void DecoderAttention::forward(Context& context, const Activations& hidden,
                               const LayerBatch& batch) const {
  output_.forward(context, mix(context, hidden, batch).mixed, hidden);
}

void DecoderAttention::observe(Context& context, const Activations& hidden, const LayerBatch& batch,
                               const Observer& observer) const {
  const Mixing mixing = mix(context, hidden, batch);
  core_.prepare_keys(context, batch, mixing.keys, hidden.dtype);
  observer(Tap::input, hidden);
  observer(Tap::keys, {mixing.keys, hidden.rows, hidden.dtype});
  observer(Tap::values, {mixing.values, hidden.rows, hidden.dtype});
  observer(Tap::inner, {mixing.mixed, hidden.rows, hidden.dtype});
}

void DecoderAttention::prepare(Preparation& preparation, const BatchShape& shape,
                               const CacheFormat& format, const CallShape& call) const {
  const LayerBatch batch = {.traits = {.shape = shape}, .format = format};
  const std::int64_t rows = call.rows.count;
  const DType dtype = call.input;
  const std::int64_t row_bytes = aligned_row_bytes(dtype, qkv_.output_columns()) +
                                 aligned_row_bytes(dtype, output_.input_columns());
  preparation.reserve(Scratch::layer, rows * row_bytes);
  qkv_.prepare(preparation, call);
  core_.prepare_mix(preparation, batch, dtype);
  output_.prepare(preparation, rows, dtype);
}

}  // namespace narrowgauge
