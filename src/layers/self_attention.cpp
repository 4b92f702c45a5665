#include "layers/self_attention.h"

#include <utility>
#include <vector>

#include "core/check.h"
#include "layers/kv_cache_impl.h"

namespace narrowgauge {
namespace {

Tensor upload_frequencies(const Rope& rope, Device device) {
  const std::vector<float> frequencies = frequencies_of(rope);
  return upload(Tensor::view(frequencies.data(), DType::f32, {std::ssize(frequencies)}), device);
}

}  // namespace

SelfAttention::SelfAttention(FusedProjection qkv, Projection output,
                             const AttentionOptions& options)
    : qkv_(std::move(qkv)), output_(std::move(output)), options_(options) {
  const Heads& heads = options.heads;
  const Shape expected_qkv = {(heads.query + 2 * heads.key_value) * heads.size,
                              qkv_.input_columns()};
  const Shape expected_output = {qkv_.input_columns(), heads.query * heads.size};
  const Shape qkv_shape = {qkv_.output_columns(), qkv_.input_columns()};
  const Shape output_shape = {output_.spec().n, output_.spec().k};
  require(qkv_shape == expected_qkv && output_shape == expected_output,
          "attention: the heads need weights of ", expected_qkv, " and ", expected_output,
          ", but they are ", qkv_shape, " and ", output_shape);

  if (options.rope) {
    frequencies_ = upload_frequencies(*options.rope, qkv_.device());
  }
}

CacheAppend::Problem SelfAttention::append_problem(std::int64_t tokens, DType dtype) const {
  return {
      .tokens = tokens,
      .heads = options_.heads,
      .dtype = dtype,
      .page_tokens = CacheLayout::kPageTokens,
      .rotation = {.width = options_.rope ? options_.rope->width : 0},
  };
}

Attention::Problem SelfAttention::attention_problem(const BatchShape& batch, DType dtype) const {
  return {
      .batch = batch,
      .heads = options_.heads,
      .dtype = dtype,
      .page_tokens = CacheLayout::kPageTokens,
      .scale = options_.scale,
  };
}

void SelfAttention::forward(Context& context, const Activations& hidden,
                            const AttentionBatch& batch) const {
  const CallShape call = dense_call(hidden.rows, hidden.dtype);
  const std::int64_t qkv_bytes = aligned_row_bytes(hidden.dtype, qkv_.output_columns());
  const std::int64_t mixed_bytes = aligned_row_bytes(hidden.dtype, output_.spec().k);
  std::byte* scratch =
      context.impl().scratch(Scratch::layer, hidden.rows * (qkv_bytes + mixed_bytes));
  const Matrix qkv = {scratch, qkv_bytes};
  const Matrix mixed = {qkv.row(hidden.rows), mixed_bytes};
  const auto* frequencies = frequencies_ ? static_cast<float*>(frequencies_->data()) : nullptr;

  qkv_.forward(context, call, {.input = hidden.values, .output = qkv});
  run<CacheAppend>(
      context, append_problem(hidden.rows, hidden.dtype),
      {.qkv = qkv, .frequencies = frequencies, .batch = batch.tables, .cache = batch.cache});
  run<Attention>(context, attention_problem(batch.shape, hidden.dtype),
                 {.queries = qkv, .batch = batch.tables, .cache = batch.cache, .output = mixed});
  output_.forward(context, call,
                  {.input = mixed, .residual = hidden.values, .output = hidden.values});
}

void SelfAttention::prepare(Preparation& preparation, const BatchShape& batch, DType dtype) const {
  const CallShape call = dense_call(batch.tokens, dtype);
  const std::int64_t row_bytes =
      aligned_row_bytes(dtype, qkv_.output_columns()) + aligned_row_bytes(dtype, output_.spec().k);
  preparation.reserve(Scratch::layer, batch.tokens * row_bytes);
  qkv_.prepare(preparation, call);
  preparation.add<CacheAppend>(append_problem(batch.tokens, dtype));
  preparation.add<Attention>(attention_problem(batch, dtype));
  preparation.add<Matmul>(output_.problem(call));
}

}  // namespace narrowgauge
