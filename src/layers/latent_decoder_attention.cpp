#include "layers/latent_decoder_attention.h"

#include <utility>

namespace narrowgauge {

LatentDecoderAttention::LatentDecoderAttention(Weights weights, const LatentDefinition& definition)
    : compression_(std::move(weights.compression)),
      query_(std::move(weights.query)),
      latent_norm_({.weight = weights.latent_norm,
                    .epsilon = definition.options.epsilon,
                    .rank = definition.sizes.rank,
                    .following = definition.sizes.shared},
                   definition.device),
      absorption_(definition),
      core_(Absorption::options(definition), definition.device),
      output_(std::move(weights.output)) {}

LatentDecoderAttention LatentDecoderAttention::clone() const {
  LatentDecoderAttention copy = *this;
  copy.compression_ = compression_.clone();
  copy.query_ = query_.clone();
  copy.absorption_ = absorption_.clone();
  copy.output_ = output_.clone();
  return copy;
}

LatentDecoderAttention::Layout LatentDecoderAttention::layout(std::int64_t rows,
                                                              DType dtype) const {
  const LatentSizes& sizes = absorption_.sizes();
  ScratchPlan plan;
  return {.compressed = plan.add(rows, compression_.output_columns(), dtype),
          .queries = plan.add(rows, bytes_of(dtype, sizes.heads * sizes.head())),
          .latent_keys = plan.add(rows, sizes.latent_key(), dtype),
          .rotated_queries = plan.add(rows, sizes.heads * sizes.latent_key(), dtype),
          .attended = plan.add(rows, output_.input_columns(), dtype),
          .bytes = plan.bytes()};
}

LatentDecoderAttention::Mixing LatentDecoderAttention::mix(Context& context,
                                                           const Activations& hidden,
                                                           const LayerBatch& batch) const {
  const DType dtype = hidden.dtype;
  const CallShape call = dense_call(hidden.rows, dtype);
  const Layout parts = layout(hidden.rows, dtype);
  std::byte* scratch = context.impl().scratch(Scratch::layer, parts.bytes);
  const Matrix compressed = parts.compressed.in(scratch);
  const Matrix raw_keys = from_column(compressed, query_rank(), dtype);
  const Matrix queries = parts.queries.in(scratch);
  const Matrix latent_keys = parts.latent_keys.in(scratch);
  const Matrix rotated = parts.rotated_queries.in(scratch);
  const Matrix attended = parts.attended.in(scratch);

  compression_.forward(context, call, {.input = hidden.values, .output = compressed});
  query_.forward(context, call,
                 {.input = query_rank() > 0 ? compressed : hidden.values, .output = queries});
  latent_norm_.forward(context, {raw_keys, hidden.rows, dtype}, latent_keys);

  const Absorption::Rows latent = absorption_.into_latent(context, call, queries);
  core_.mix(context, batch, dtype,
            {.queries = latent.queries,
             .keys = latent_keys,
             .prepared_queries = rotated,
             .output = latent.results});
  absorption_.out_of_latent(context, call, latent, attended);
  return {.compressed = compressed, .mixed = attended};
}

void LatentDecoderAttention::forward(Context& context, const Activations& hidden,
                                     const LayerBatch& batch) const {
  output_.forward(context, mix(context, hidden, batch).mixed, hidden);
}

void LatentDecoderAttention::observe(Context& context, const Activations& hidden,
                                     const LayerBatch& batch, const Observer& observer) const {
  const Mixing mixing = mix(context, hidden, batch);
  observer(Tap::input, hidden);
  if (query_rank() > 0) {
    observer(Tap::latent_query, {mixing.compressed, hidden.rows, hidden.dtype});
  }
  observer(Tap::inner, {mixing.mixed, hidden.rows, hidden.dtype});
}

void LatentDecoderAttention::prepare(Preparation& preparation, const BatchShape& shape,
                                     const CacheFormat& format, const CallShape& call) const {
  const LayerBatch batch = {.traits = {.shape = shape}, .format = format};
  const std::int64_t rows = call.rows.count;
  const DType dtype = call.input;
  preparation.reserve(Scratch::layer, layout(rows, dtype).bytes);
  compression_.prepare(preparation, call);
  query_.prepare(preparation, call);
  latent_norm_.prepare(preparation, rows, dtype);
  absorption_.prepare(preparation, call);
  core_.prepare_mix(preparation, batch, dtype);
  output_.prepare(preparation, rows, dtype);
}

}  // namespace narrowgauge
