#include "layers/decoder_attention.h"

#include <utility>
#include <vector>

#include "core/check.h"
#include "formats/numbers.h"
#include "layers/kv_cache_impl.h"

namespace narrowgauge {
namespace {

Tensor upload_frequencies(const Rope& rope, Device device) {
  const std::vector<float> frequencies = frequencies_of(rope);
  return upload(Tensor::view(frequencies.data(), DType::f32, {std::ssize(frequencies)}), device);
}

const float* floats_of(const Tensor& tensor) {
  return static_cast<const float*>(tensor.data());
}

}  // namespace

DecoderAttention::DecoderAttention(FusedProjection qkv, ResidualProjection output,
                                   DecoderAttentionSpec options,
                                   const std::optional<HeadNormWeights>& head_norm)
    : qkv_(std::move(qkv)), output_(std::move(output)), options_(std::move(options)) {
  const Heads& heads = options_.heads;
  const Shape expected_qkv = {(heads.query + 2 * heads.key_value) * heads.size,
                              qkv_.input_columns()};
  const Shape expected_output = {qkv_.input_columns(), heads.query * heads.size};
  const Shape qkv_shape = {qkv_.output_columns(), qkv_.input_columns()};
  const Shape output_shape = {output_.output_columns(), output_.input_columns()};
  require(qkv_shape == expected_qkv && output_shape == expected_output,
          "attention: the heads need weights of ", expected_qkv, " and ", expected_output,
          ", but they are ", qkv_shape, " and ", output_shape);

  const Device device = qkv_.device();
  if (options_.rope) {
    frequencies_ = upload_frequencies(*options_.rope, device);
  }
  if (head_norm) {
    head_norm_ = {.norm = head_norm->norm,
                  .query = upload(convert(head_norm->query, DType::f32), device),
                  .key = upload(convert(head_norm->key, DType::f32), device)};
  }
}

DecoderAttention DecoderAttention::clone() const {
  DecoderAttention copy = *this;
  copy.qkv_ = qkv_.clone();
  copy.output_ = output_.clone();
  return copy;
}

CacheAppend::Problem DecoderAttention::append_problem(std::int64_t tokens, DType dtype) const {
  return {
      .tokens = tokens,
      .heads = options_.heads,
      .dtype = dtype,
      .cache = {.page_tokens = CacheLayout::kPageTokens},
      .rotation = options_.rope ? rotation_of(*options_.rope) : Rotation{},
      .norm = head_norm_ ? std::optional(head_norm_->norm) : std::nullopt,
  };
}

Attend::Problem DecoderAttention::attention_problem(const BatchShape& batch, DType dtype) const {
  return {
      .batch = batch,
      .heads = options_.heads,
      .dtype = dtype,
      .cache = {.page_tokens = CacheLayout::kPageTokens},
      .score = options_.score,
      .mask = options_.mask,
  };
}

void DecoderAttention::forward(Context& context, const Activations& hidden,
                               const BatchView& batch) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  const std::int64_t qkv_bytes = aligned_row_bytes(hidden.dtype, qkv_.output_columns());
  const std::int64_t mixed_bytes = aligned_row_bytes(hidden.dtype, output_.input_columns());
  std::byte* scratch =
      context.impl().scratch(Scratch::layer, hidden.rows * (qkv_bytes + mixed_bytes));
  const Matrix qkv = {scratch, qkv_bytes};
  const Matrix mixed = {qkv.row(hidden.rows), mixed_bytes};
  const Heads& heads = options_.heads;
  const auto from_head = [&](std::int64_t head) {
    return Matrix{qkv.data + bytes_of(hidden.dtype, head * heads.size), qkv_bytes};
  };

  qkv_.forward(context, call, {.input = hidden.values, .output = qkv});
  run<CacheAppend>(context, append_problem(hidden.rows, hidden.dtype),
                   {.queries = qkv,
                    .keys = from_head(heads.query),
                    .values = from_head(heads.query + heads.key_value),
                    .prepared_queries = qkv,
                    .rotation = {frequencies_ ? floats_of(*frequencies_) : nullptr},
                    .query_norm = {head_norm_ ? floats_of(head_norm_->query) : nullptr},
                    .key_norm = {head_norm_ ? floats_of(head_norm_->key) : nullptr},
                    .batch = batch.tables,
                    .cache = batch.cache});
  run<Attend>(context, attention_problem(batch.shape, hidden.dtype),
              {.queries = qkv, .batch = batch.tables, .cache = batch.cache, .output = mixed});
  output_.forward(context, mixed, hidden);
}

void DecoderAttention::prepare(Preparation& preparation, const BatchShape& batch,
                               DType dtype) const {
  const CallShape call = dense_call(batch.tokens, dtype);
  const std::int64_t row_bytes = aligned_row_bytes(dtype, qkv_.output_columns()) +
                                 aligned_row_bytes(dtype, output_.input_columns());
  preparation.reserve(Scratch::layer, batch.tokens * row_bytes);
  qkv_.prepare(preparation, call);
  preparation.add<CacheAppend>(append_problem(batch.tokens, dtype));
  preparation.add<Attend>(attention_problem(batch, dtype));
  output_.prepare(preparation, batch.tokens, dtype);
}

}  // namespace narrowgauge
