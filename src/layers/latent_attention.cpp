#include "narrowgauge/latent_attention.h"

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/attention_impl.h"
#include "layers/batch_rows.h"
#include "layers/latent_forms.h"
#include "layers/latent_norm.h"
#include "layers/linear_impl.h"

namespace narrowgauge {
namespace {

void check_linears(const LatentWeights& weights) {
  const Linear& down = weights.key_value_compression.down;
  const std::optional<Compression>& compression = weights.query_compression;
  const Linear& first = compression ? compression->down : weights.query;
  for (const Linear* linear : {&first, &weights.query, &weights.output}) {
    require(linear->device() == down.device(),
            "latent attention: the projections must share a device, got ", down.device(), " and ",
            linear->device());
  }
  require(
      first.in_features() == down.in_features(),
      "latent attention: queries and keys must come from one input, but their projections take ",
      first.in_features(), " and ", down.in_features(), " features");
  require(!compression || first.out_features() == weights.query.in_features(),
          "latent attention: queries are compressed to ", first.out_features(),
          " features, but their projection takes ", weights.query.in_features());
}

LatentSizes sizes_of(const LatentWeights& weights, std::int64_t heads) {
  const std::int64_t queries = weights.query.out_features();
  require(heads >= 1 && queries % heads == 0, "latent attention: the heads must divide the ",
          queries, " features of the queries, got ", heads);
  const std::int64_t rank = weights.key_value_up.in_features();
  const std::int64_t compressed = weights.key_value_compression.down.out_features();
  const std::int64_t shared = compressed - rank;
  require(1 <= shared && shared < queries / heads, "latent attention: a latent vector of ", rank,
          " must be followed by 1 to ", queries / heads - 1,
          " shared channels, but its compression gives ", compressed, " features in all");
  const std::int64_t own = queries / heads - shared;
  return {.heads = heads,
          .rank = rank,
          .own = own,
          .shared = shared,
          .value = weights.key_value_up.out_features() / heads - own};
}

DType usual_type(const QuantizedWeight& weight, Device device) {
  if (!weight.scheme().weights) {
    return weight.codes().dtype();
  }
  return device.is_host() ? DType::f32 : DType::bf16;
}

std::int64_t own_heads(const LatentOptions& options) {
  const Collectives* group = options.parallel.tensor.get();
  return group != nullptr ? tensor_share({.query = options.heads}, group).query.count
                          : options.heads;
}

LatentDefinition checked_definition(const LatentWeights& weights, const LatentOptions& options) {
  check_linears(weights);
  const LatentSizes sizes = sizes_of(weights, own_heads(options));
  const QuantizedWeight& up = weights.key_value_up;
  LatentDefinition definition = {
      .sizes = sizes,
      .options = options,
      .expansion = split_key_value_up(up, sizes.heads, sizes.own),
      .dtype = options.dtype.value_or(usual_type(up, weights.output.device())),
      .device = weights.output.device()};
  check_float(definition.dtype, "latent attention: the type that key_value_up is decoded to");
  require(weights.output.in_features() == sizes.heads * sizes.value,
          "latent attention: the output projection must take ", sizes.heads * sizes.value,
          " features, got ", weights.output.in_features());
  require(options.mask.extent != MaskExtent::cross,
          "latent attention: its keys come from its own input, so its mask cannot be `cross`");
  if (const std::optional<Rope>& rope = options.rope) {
    require(rope->width >= 0 && rope->first_channel >= 0 &&
                rope->first_channel <= sizes.shared - rope->width,
            "latent attention: a rotation of ", rope->width, " channels from channel ",
            rope->first_channel, " does not fit the ", sizes.shared, " shared ones");
  }
  return definition;
}

/// A `Compression` on a device.
class Compressor {
 public:
  Compressor(const Compression& compression, std::int64_t rank, float epsilon)
      : down_(compression.down),
        norm_({.weight = compression.norm,
               .epsilon = epsilon,
               .rank = rank,
               .following = down_.out_features() - rank},
              down_.device()) {}

  [[nodiscard]] std::int64_t in_features() const { return down_.in_features(); }
  [[nodiscard]] std::int64_t out_features() const { return down_.out_features(); }

  void forward(Context& context, const Activations& x, const Matrix& output) const {
    const std::int64_t row_bytes = aligned_row_bytes(x.dtype, out_features());
    const Matrix raw = {context.impl().scratch(Scratch::layer, x.rows * row_bytes), row_bytes};
    down_.impl().projection.forward(context, dense_call(x.rows, x.dtype),
                                    {.input = x.values, .output = raw});
    norm_.forward(context, {raw, x.rows, x.dtype}, output);
  }

  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const {
    preparation.reserve(Scratch::layer, rows * aligned_row_bytes(dtype, out_features()));
    down_.impl().projection.prepare(preparation, dense_call(rows, dtype));
    for (std::int64_t count = 1; count <= rows; ++count) {
      norm_.prepare(preparation, count, dtype);
    }
  }

 private:
  Linear down_;
  LatentNorm norm_;
};

}  // namespace

class LatentAttention::Impl {
 public:
  Impl(const LatentWeights& weights, const LatentDefinition& definition)
      : key_compressor_(weights.key_value_compression, definition.sizes.rank,
                        definition.options.epsilon),
        query_(weights.query),
        absorbed_(definition),
        output_(weights.output) {
    split().check_output("latent attention: the layer", output_);
    if (weights.query_compression) {
      query_compressor_.emplace(*weights.query_compression, query_.in_features(),
                                definition.options.epsilon);
    }
    if (ExpandedForm::suits(definition)) {
      expanded_.emplace(definition);
    }
  }

  [[nodiscard]] const Attention& attention() const { return absorbed_.attention(); }
  [[nodiscard]] std::int64_t in_features() const { return key_compressor_.in_features(); }
  [[nodiscard]] std::int64_t out_features() const { return output_.out_features(); }

  void forward(Context& context, const AttentionStep& step, const Activations& x,
               const Matrix& y) const {
    const CallShape call = dense_call(x.rows, x.dtype);
    const Layout parts = layout(x.rows, x.dtype);
    std::byte* scratch = context.impl().scratch(Scratch::model, parts.bytes);
    const auto as_tensor = [&](const ScratchPlan::Part& part, std::int64_t columns) {
      return Tensor::view(part.in(scratch).data, x.dtype, {x.rows, columns},
                          {.device = context.device()});
    };

    Matrix query_input = x.values;
    if (query_compressor_) {
      query_input = parts.latent_queries.in(scratch);
      query_compressor_->forward(context, x, query_input);
    }
    query_.impl().projection.forward(context, call,
                                     {.input = query_input, .output = parts.queries.in(scratch)});
    key_compressor_.forward(context, x, parts.latent_keys.in(scratch));
    attend(context, step,
           {.queries = as_tensor(parts.queries, query_.out_features()),
            .latent_keys = as_tensor(parts.latent_keys, key_compressor_.out_features()),
            .output = as_tensor(parts.attended, output_.in_features())});
    output_.impl().projection.forward(context, call,
                                      {.input = parts.attended.in(scratch), .output = y});
  }

  void prepare(Context& context, const AttentionLimits& limits) const {
    Preparation preparation(context.impl().hardware());
    absorbed_.prepare(preparation, context, limits);
    if (expanded_ &&
        (limits.cache == nullptr || expands_for(limits.cache->layers()[limits.layer]))) {
      expanded_->prepare(preparation, context, limits);
    }
    const std::int64_t rows = split().most_rows(limits.rows);
    if (query_compressor_) {
      query_compressor_->prepare(preparation, rows, limits.dtype);
    }
    key_compressor_.prepare(preparation, rows, limits.dtype);
    for (const Linear* linear : {&query_, &output_}) {
      linear->impl().projection.prepare(preparation, dense_call(rows, limits.dtype));
    }
    preparation.reserve(Scratch::model, layout(rows, limits.dtype).bytes);
    preparation.finish(context);
  }

 private:
  struct Layout {
    ScratchPlan::Part latent_queries;
    ScratchPlan::Part queries;
    ScratchPlan::Part latent_keys;
    ScratchPlan::Part attended;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] const AttentionSplit& split() const { return attention().impl().core().split(); }

  [[nodiscard]] Layout layout(std::int64_t rows, DType dtype) const {
    ScratchPlan plan;
    return {.latent_queries = plan.add(query_compressor_ ? rows : 0, query_.in_features(), dtype),
            .queries = plan.add(rows, bytes_of(dtype, query_.out_features())),
            .latent_keys = plan.add(rows, bytes_of(dtype, key_compressor_.out_features())),
            .attended = plan.add(rows, bytes_of(dtype, output_.in_features())),
            .bytes = plan.bytes()};
  }

  /// New tokens see each other as the cache holds them, so that chunks agree with a whole prompt.
  [[nodiscard]] bool expands_for(const CacheLayer& held) const { return expanded_ && !held.codes; }

  void attend(Context& context, const AttentionStep& step, const LatentRows& rows) const {
    const AttentionBatch::Impl& batch = step.batch.impl();
    if (expanded_ && batch.traits().form == BatchForm::uncached) {
      expanded_->forward(context, step.batch, rows);
    } else if (batch.without_cache() && expands_for(batch.cache_layer(step.layer))) {
      attention().store(context, step, rows.latent_keys);
      expanded_->forward(context, *batch.without_cache(), rows);
    } else {
      absorbed_.forward(context, step, rows);
    }
  }

  std::optional<Compressor> query_compressor_;
  Compressor key_compressor_;
  Linear query_;
  AbsorbedForm absorbed_;
  std::optional<ExpandedForm> expanded_;
  Linear output_;
};

LatentAttention::LatentAttention(const LatentWeights& weights, const LatentOptions& options)
    : impl_(std::make_shared<const Impl>(weights, checked_definition(weights, options))) {}

Device LatentAttention::device() const {
  return impl_->attention().device();
}

std::int64_t LatentAttention::in_features() const {
  return impl_->in_features();
}

std::int64_t LatentAttention::out_features() const {
  return impl_->out_features();
}

CacheLayer LatentAttention::cache_layer() const {
  return impl_->attention().cache_layer();
}

void LatentAttention::forward(Context& context, const AttentionStep& step, const Tensor& x,
                              const Tensor& y) const {
  const BatchRows rows = {.batch = step.batch, .dtype = x.dtype(), .device = device()};
  const CheckedRows input = rows.input(x, "latent attention: x", in_features());
  const CheckedRows output = rows.output(y, "latent attention: y", out_features());
  impl_->attention().impl().check(context, step, x.dtype(), CacheAppend::Parts::all);
  impl_->forward(context, step, {input.matrix, input.count, rows.dtype}, output.matrix);
}

void LatentAttention::prepare(Context& context, const AttentionLimits& limits) const {
  impl_->prepare(context, limits);
}

}  // namespace narrowgauge
