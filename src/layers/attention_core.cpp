#include "layers/attention_core.h"

#include <algorithm>
#include <cmath>
#include <variant>
#include <vector>

#include "core/check.h"
#include "formats/selection.h"
#include "layers/arguments.h"
#include "layers/mask.h"
#include "layers/own_queries.h"
#include "layers/parameters.h"
#include "layers/position_bias.h"
#include "layers/rope.h"

namespace narrowgauge {
namespace {

void check_cross(const AttentionOptions& options) {
  require(!options.rope && !options.score.logn_length &&
              std::holds_alternative<std::monostate>(options.score.bias),
          "attention: the tokens of cross attention have no place among its keys, so it takes no "
          "rotation, logn or bias");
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
    : split_(options, device),
      heads_(split_.attended().of(split_.whole_heads())),
      mask_(mask_of(options.mask)),
      idle_heads_(IdleHeads::of(mask_, split_.attended())),
      clip_(options.clip),
      math_(options.math) {
  check_positive(clip_.value_or(1), "attention: the clip");
  if (mask_.extent == MaskExtent::cross) {
    check_cross(options);
  }
  if (options.rope) {
    set_rope(*options.rope, device);
  }
  if (options.norm && !split_.normalises()) {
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
  const auto upload_own = [&](const NormTensors& tensors, std::string_view what,
                              std::int64_t all_heads, const Interval& own) {
    if (norm.norm.span == HeadNorm::Span::head) {
      return upload(tensors, what, {heads_.size}, device);
    }
    const Shape shape = {all_heads, heads_.size};
    return transformed(host_floats(tensors, what, shape), [&](const Tensor& whole) {
      return upload(reshaped(whole, shape).slice(0, own.first, own.end()), device);
    });
  };
  const Heads& whole = split_.whole_heads();
  const HeadShare& own = split_.attended();
  norm_ = norm.norm;
  query_norm_ = upload_own(norm.query, "attention: the query norm", whole.query, own.query);
  key_norm_ = upload_own(norm.key, "attention: the key norm", whole.key_value, own.key_value);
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
    const Tensor sinks =
        host_floats(*options.sinks, "attention: the sinks", {split_.whole_heads().query});
    sinks_ = upload(take_columns(sinks, head_numbers()), device);
  }
}

void AttentionCore::set_bias(const ScoreOptions& options, Device device) {
  const std::int64_t heads = split_.whole_heads().query;
  if (const auto* alibi = std::get_if<AlibiBias>(&options.bias)) {
    score_.bias = Score::Bias::alibi;
    const Tensor slopes = host_floats(alibi->slopes, "attention: ALiBi's slopes", {heads});
    bias_ = upload(take_columns(slopes, head_numbers()), device);
  } else if (const auto* relative = std::get_if<RelativeBias>(&options.bias)) {
    const RelativeBuckets& buckets = relative->buckets;
    const Tensor weights = host_floats(relative->weights, "attention: the relative bias's weights",
                                       {buckets.count, heads});
    score_.bias = Score::Bias::by_distance;
    bias_reach_ = buckets.max_distance;
    const Tensor own = take_columns(reshaped(weights, {buckets.count, heads}), head_numbers());
    bias_ = upload(bias_by_distance(buckets, floats_in(own)), DType::f32, device);
  } else if (const auto* pairs = std::get_if<PairBias>(&options.bias)) {
    require(pairs->table.elements() <= INT32_MAX,
            "attention: the bias table must hold fewer than 2^31 numbers, got ",
            pairs->table.shape());
    score_.bias = Score::Bias::by_pair;
    bias_reach_ = columns_of(pairs->table);
    const Shape shape = {heads, bias_reach_, bias_reach_};
    Tensor table = host_floats(pairs->table, "attention: the bias table", shape);
    if (heads_.query < heads) {
      table = take_rows(reshaped(table, {heads, bias_reach_ * bias_reach_}), head_numbers());
    }
    bias_ = upload(table, device);
  }
}

Indices AttentionCore::head_numbers() const {
  const Interval& own = split_.attended().query;
  return idle_heads_ ? idle_heads_->numbers() : index_range(own.first, own.count, own.end());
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

void AttentionCore::prepare_keys(Context& context, const LayerBatch& batch, const Matrix& keys,
                                 DType dtype) const {
  // Only queries are written anywhere but to a cache, so the keys pass for those.
  AttentionCore twin = *this;
  twin.heads_.query = heads_.key_value;
  twin.query_norm_ = key_norm_;
  twin.append(context, twin.append_problem(batch, dtype, CacheAppend::Parts::queries), batch,
              {.queries = keys, .prepared_queries = keys});
}

void AttentionCore::attend(Context& context, const Attend::Problem& problem,
                           const LayerBatch& batch, const AttendRows& rows) const {
  const Attend::Operands operands = {.queries = rows.prepared_queries,
                                     .batch = batch.tables,
                                     .cache = batch.cache,
                                     .output = rows.output,
                                     .score = {.bias = data_of<float>(bias_),
                                               .reach = bias_reach_,
                                               .sinks = data_of<float>(sinks_)},
                                     .mask = batch.mask,
                                     .log_sums = rows.log_sums};
  if (split_.gathers_keys()) {
    attend_own_queries(context, problem, operands, batch.own_queries);
  } else if (idle_heads_) {
    idle_heads_->attend(context, problem, operands);
  } else {
    run<Attend>(context, problem, operands);
  }
}

void AttentionCore::prepare_attend(Preparation& preparation, const Attend::Problem& problem) const {
  if (split_.gathers_keys()) {
    prepare_own_queries(preparation, problem, bias_reach_);
  } else if (idle_heads_) {
    idle_heads_->prepare(preparation, problem);
  } else {
    preparation.add<Attend>(problem);
  }
}

void AttentionCore::mix(Context& context, const LayerBatch& batch, DType dtype,
                        const AttentionRows& own) const {
  const ExchangeCall call = {.rows = batch.traits.shape.tokens, .dtype = dtype};
  std::byte* memory = context.impl().scratch(Scratch::split, split_.bytes(call));
  const AttentionRows rows = split_.begin(context, call, own, memory);
  append(context, append_problem(batch, dtype), batch,
         {.queries = rows.queries,
          .keys = rows.keys,
          .values = rows.values,
          .prepared_queries = rows.prepared_queries});
  attend(context, attend_problem(batch, dtype), batch,
         {.prepared_queries = rows.prepared_queries, .output = rows.output});
  split_.finish(context, call, own, memory);
}

void AttentionCore::prepare_mix(Preparation& preparation, const LayerBatch& batch,
                                DType dtype) const {
  const ExchangeCall call = {.rows = batch.traits.shape.tokens, .dtype = dtype};
  preparation.reserve(Scratch::split, split_.bytes(call));
  split_.prepare(preparation, call);
  preparation.add<CacheAppend>(append_problem(batch, dtype));
  prepare_attend(preparation, attend_problem(batch, dtype));
}

}  // namespace narrowgauge
