#include "layers/attention_core.h"

#include <algorithm>
#include <cmath>
#include <variant>
#include <vector>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/mask.h"
#include "layers/parameters.h"
#include "layers/position_bias.h"
#include "layers/rope.h"
#include "layers/size_checks.h"

namespace narrowgauge {
namespace {

void check_heads(const Heads& heads, bool latent) {
  check_head_count("attention", "query", heads.query);
  require(heads.key_value >= 1 && heads.query % heads.key_value == 0,
          "attention: the key/value heads must divide the ", heads.query, " query heads, got ",
          heads.key_value);
  check_head_sizes("attention", heads, latent);
}

void check_cross(const AttentionOptions& options) {
  require(!options.rope && !options.score.logn_length &&
              std::holds_alternative<std::monostate>(options.score.bias),
          "attention: the tokens of cross attention have no place among its keys, so it takes no "
          "rotation, logn or bias");
}

/// So that equal heads compare equal, and share their kernels.
Heads canonical(Heads heads) {
  if (heads.narrow_values == heads.size) {
    heads.narrow_values.reset();
  }
  return heads;
}

template <class T>
Tensor upload(const std::vector<T>& values, DType dtype, Device device) {
  return upload(Tensor::view(values.data(), dtype, {std::ssize(values)}), device);
}

HeadNormTables tables_of(const NormTensors& tensors) {
  return {.weight = data_of<float>(tensors.weight), .bias = data_of<float>(tensors.bias)};
}

}  // namespace

AttentionCore::AttentionCore(const AttentionOptions& options, Device device)
    : heads_(canonical(options.heads)),
      mask_(mask_of(options.mask)),
      clip_(options.clip),
      math_(options.math) {
  check_heads(heads_, options.latent);
  check_positive(clip_.value_or(1), "attention: the clip");
  if (mask_.extent == MaskExtent::cross) {
    check_cross(options);
  }
  if (options.rope) {
    set_rope(*options.rope, device);
  }
  if (options.norm) {
    set_norm(*options.norm, device);
  }
  set_score(options.score, device);
  set_bias(options.score, device);
}

void AttentionCore::set_rope(const Rope& rope, Device device) {
  validate(rope);
  require(rope.first_channel <= heads_.size - rope.width, "attention: a rotation of ", rope.width,
          " channels from channel ", rope.first_channel, " does not fit a head of ", heads_.size);
  rotation_ = rotation_of(rope);
  frequencies_ = upload(frequencies_of(rope), DType::f32, device);
  if (rotation_.axes > 1) {
    pair_axes_ = upload(pair_axes_of(rope), DType::i32, device);
  }
}

void AttentionCore::set_norm(const QueryKeyNorm& norm, Device device) {
  check_epsilon(norm.norm.epsilon, "attention: the norm");
  const auto shape_for = [&](std::int64_t heads) {
    return norm.norm.span == HeadNorm::Span::head ? Shape{heads_.size} : Shape{heads, heads_.size};
  };
  norm_ = norm.norm;
  query_norm_ = upload(norm.query, "attention: the query norm", shape_for(heads_.query), device);
  key_norm_ = upload(norm.key, "attention: the key norm", shape_for(heads_.key_value), device);
}

void AttentionCore::set_score(const ScoreOptions& options, Device device) {
  const auto usual_scale = static_cast<float>(1 / std::sqrt(heads_.size));
  score_ = {.scale = options.scale.value_or(usual_scale),
            .logn_length = options.logn_length,
            .softcap = options.softcap,
            .learned_sinks = options.sinks.has_value()};
  check_positive(score_.scale, "attention: the scale");
  check_positive(score_.softcap.value_or(1), "attention: the softcap");
  const std::int64_t logn_length = score_.logn_length.value_or(2);
  require(logn_length >= 2, "attention: the length for logn must be at least 2, got ", logn_length);
  if (options.sinks) {
    sinks_ = upload(host_floats(*options.sinks, "attention: the sinks", {heads_.query}), device);
  }
}

void AttentionCore::set_bias(const ScoreOptions& options, Device device) {
  const std::int64_t heads = heads_.query;
  if (const auto* alibi = std::get_if<AlibiBias>(&options.bias)) {
    score_.bias = Score::Bias::alibi;
    bias_ = upload(host_floats(alibi->slopes, "attention: ALiBi's slopes", {heads}), device);
  } else if (const auto* relative = std::get_if<RelativeBias>(&options.bias)) {
    const RelativeBuckets& buckets = relative->buckets;
    const Tensor weights = host_floats(relative->weights, "attention: the relative bias's weights",
                                       {buckets.count, heads});
    score_.bias = Score::Bias::by_distance;
    bias_reach_ = buckets.max_distance;
    bias_ = upload(bias_by_distance(buckets, floats_in(weights)), DType::f32, device);
  } else if (const auto* pairs = std::get_if<PairBias>(&options.bias)) {
    require(pairs->table.elements() <= INT32_MAX,
            "attention: the bias table must hold fewer than 2^31 numbers, got ",
            pairs->table.shape());
    score_.bias = Score::Bias::by_pair;
    bias_reach_ = columns_of(pairs->table);
    const Shape shape = {heads, bias_reach_, bias_reach_};
    bias_ = upload(host_floats(pairs->table, "attention: the bias table", shape), device);
  }
}

void AttentionCore::check(const BatchTraits& batch) const {
  require(!batch.prefixed || mask_.extent != MaskExtent::causal,
          "attention: the batch has a prefix, but the layer's mask is causal");
  require(batch.custom != Mask::Custom::tree || mask_.extent != MaskExtent::all,
          "attention: the batch has a draft tree, but the layer's mask lets tokens see later ones");
  require(score_.bias != Score::Bias::by_pair || batch.shape.max_keys <= bias_reach_,
          "attention: a sequence of ", batch.shape.max_keys, " tokens outgrows the bias table of ",
          bias_reach_);
  require(rotation_.width == 0 || batch.position_axes == 1 || batch.position_axes == rotation_.axes,
          "attention: the rotation has ", rotation_.axes, " axes, but the batch has positions on ",
          batch.position_axes);
}

CacheAppend::Problem AttentionCore::append_problem(const LayerBatch& batch, DType dtype,
                                                   CacheAppend::Parts parts) const {
  const bool of_encoder =
      mask_.extent == MaskExtent::cross && parts == CacheAppend::Parts::keys_and_values;
  return {.tokens = batch.traits.shape.tokens,
          .heads = heads_,
          .dtype = dtype,
          .cache = batch.format,
          .rotation = rotation_,
          .norm = norm_,
          .clip = of_encoder ? std::nullopt : clip_,
          .parts = parts};
}

Attend::Problem AttentionCore::attend_problem(const LayerBatch& batch, DType dtype,
                                              Attend::LogSums log_sums) const {
  Attend::Problem problem = {.batch = batch.traits.shape,
                             .heads = heads_,
                             .dtype = dtype,
                             .cache = batch.format,
                             .score = score_,
                             .mask = mask_,
                             .log_sums = log_sums,
                             .math = math_};
  problem.score.learned_sinks = score_.learned_sinks && log_sums != Attend::LogSums::merged;
  problem.mask.padded = batch.traits.padded;
  problem.mask.custom = batch.traits.custom;
  return problem;
}

void AttentionCore::append(Context& context, const CacheAppend::Problem& problem,
                           const LayerBatch& batch, const AppendRows& rows) const {
  run<CacheAppend>(context, problem,
                   {.queries = rows.queries,
                    .keys = rows.keys,
                    .values = rows.values,
                    .prepared_queries = rows.prepared_queries,
                    .rotation = {.frequencies = data_of<float>(frequencies_),
                                 .pair_axes = data_of<std::int32_t>(pair_axes_)},
                    .query_norm = tables_of(query_norm_),
                    .key_norm = tables_of(key_norm_),
                    .batch = batch.tables,
                    .cache = batch.cache});
}

void AttentionCore::attend(Context& context, const Attend::Problem& problem,
                           const LayerBatch& batch, const AttendRows& rows) const {
  run<Attend>(context, problem,
              {.queries = rows.prepared_queries,
               .batch = batch.tables,
               .cache = batch.cache,
               .output = rows.output,
               .score = {.bias = data_of<float>(bias_),
                         .reach = bias_reach_,
                         .sinks = data_of<float>(sinks_)},
               .mask = batch.mask,
               .log_sums = rows.log_sums});
}

}  // namespace narrowgauge
