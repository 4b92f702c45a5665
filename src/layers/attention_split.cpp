#include "layers/attention_split.h"

#include <utility>
#include <variant>
#include <vector>

#include "core/check.h"
#include "formats/selection.h"
#include "layers/attention_batch_impl.h"
#include "layers/head_trade.h"
#include "layers/key_gather.h"
#include "layers/linear_impl.h"
#include "layers/parameters.h"
#include "layers/row_share.h"
#include "layers/size_checks.h"

namespace narrowgauge {
namespace {

using Parts = CacheAppend::Parts;

/// So that equal heads compare equal, and share their kernels.
Heads canonical(Heads heads) {
  if (heads.narrow_values == heads.size) {
    heads.narrow_values.reset();
  }
  return heads;
}

/// A rank's queries then attend as if they were their sequence's last, which only a relative bias
/// can be corrected for. Causal queries would also leave the last rank with most of the work.
bool suits_gathering(const AttentionOptions& options) {
  const ScoreOptions& score = options.score;
  const MaskOptions& mask = options.mask;
  const bool has_other_bias =
      std::holds_alternative<AlibiBias>(score.bias) || std::holds_alternative<PairBias>(score.bias);
  return mask.extent == MaskExtent::all && !mask.window && !mask.sparsity && !score.logn_length &&
         !has_other_bias;
}

void check_rank(const Collectives& group) {
  require(0 <= group.rank() && group.rank() < group.ranks(), "attention: a group of ",
          group.ranks(), " ranks has no rank ", group.rank());
}

NormTensors flattened(const NormTensors& tensors, std::string_view what, const Shape& shape) {
  return transformed(host_floats(tensors, what, shape),
                     [](const Tensor& floats) { return reshaped(floats, {floats.elements()}); });
}

std::string describe(const Collectives* group) {
  return group != nullptr ? concat("a group of ", group->ranks()) : "none";
}

}  // namespace

HeadShare tensor_share(const Heads& whole, const Collectives* group) {
  check_head_count("attention", "query", whole.query);
  require(whole.key_value >= 1 && whole.query % whole.key_value == 0,
          "attention: the key/value heads must divide the ", whole.query, " query heads, got ",
          whole.key_value);
  if (group == nullptr) {
    return {.query = {.count = whole.query}, .key_value = {.count = whole.key_value}};
  }
  check_rank(*group);
  const std::int64_t ranks = group->ranks();
  require(
      whole.query % ranks == 0 && (whole.key_value % ranks == 0 || ranks % whole.key_value == 0),
      "attention: cannot split ", whole.query, " query heads and ", whole.key_value,
      " key/value heads evenly among ", ranks, " tensor ranks");
  return head_shares(whole, ranks, "attention")[group->rank()];
}

AttentionSplit::AttentionSplit(const AttentionOptions& options, Device device)
    : parallel_(options.parallel),
      whole_(canonical(options.heads)),
      attended_(tensor_share(whole_, parallel_.tensor.get())),
      projected_(attended_.of(whole_)),
      gathers_keys_(parallel_.context && suits_gathering(options)) {
  check_head_sizes("attention", whole_, options.latent);
  if (parallel_.context) {
    split_context(options.latent);
  }
  const bool has_all_heads = !parallel_.tensor && (!parallel_.context || gathers_keys_);
  if (options.norm && options.norm->norm.span == HeadNorm::Span::all_heads && !has_all_heads) {
    require(!options.clip, "attention: a norm over all ", whole_.query,
            " heads cannot follow a clip if the heads are split among ranks");
    set_norms(*options.norm, device);
  }
}

void AttentionSplit::split_context(bool latent) {
  const std::shared_ptr<Collectives>& group = parallel_.context;
  check_rank(*group);
  require(group != parallel_.tensor, "attention: the tensor ranks and the context ranks must be ",
          "two groups, but are the same one of ", group->ranks());
  if (gathers_keys_) {
    exchange_ = key_gather(group, projected_, latent);
    return;
  }
  std::vector<HeadShare> shares =
      head_shares(projected_, group->ranks(), "attention: context parallel");
  const HeadShare& share = shares[group->rank()];
  attended_ = {
      .query = {attended_.query.first + share.query.first, share.query.count},
      .key_value = {attended_.key_value.first + share.key_value.first, share.key_value.count}};
  exchange_ = head_trade(group, projected_, latent, std::move(shares));
}

void AttentionSplit::set_norms(const QueryKeyNorm& norm, Device device) {
  const auto norm_of = [&](const NormTensors& tensors, std::int64_t Heads::*heads,
                           std::string_view what) {
    const RowNorm::Description whole = {
        .norm = {.kind = norm.norm.kind, .epsilon = norm.norm.epsilon},
        .columns = whole_.*heads * whole_.size,
        .tensors = flattened(tensors, what, {whole_.*heads, whole_.size})};
    return SplitNorm(whole, {parallel_.tensor, projected_.*heads * whole_.size}, what, device);
  };
  query_norm_ = norm_of(norm.query, &Heads::query, "attention: the query norm");
  key_norm_ = norm_of(norm.key, &Heads::key_value, "attention: the key norm");
}

std::int64_t AttentionSplit::most_rows(std::int64_t all_rows) const {
  return RowShare(all_rows, parallel_.context.get()).most;
}

std::string AttentionSplit::name(std::string_view owner) const {
  if (!parallel_.tensor) {
    return std::string(owner);
  }
  return concat(owner, " (", projected_.query, " of its ", whole_.query, " heads)");
}

void AttentionSplit::check_batch(std::string_view owner, const AttentionBatch& batch) const {
  const Collectives* given = batch.impl().context_ranks();
  if (given != parallel_.context.get()) {
    throw InvalidArgument(concat(owner, "'s batch must have as its context_ranks the layer's very ",
                                 "context group; the layer has ", describe(parallel_.context.get()),
                                 ", and the batch ", describe(given)));
  }
}

void AttentionSplit::check_output(std::string_view owner, const Linear& output) const {
  const Collectives* given = output.impl().projection.input_ranks();
  require(given == parallel_.tensor.get(), owner,
          "'s output projection must have as its input_ranks the layer's very tensor group; the "
          "layer has ",
          describe(parallel_.tensor.get()), ", and the projection ", describe(given));
}

std::int64_t AttentionSplit::bytes(const ExchangeCall& call) const {
  return layout(call).bytes;
}

AttentionRows AttentionSplit::begin(Context& context, const ExchangeCall& call, AttentionRows own,
                                    std::byte* memory) const {
  const Layout parts = layout(call);
  const auto normalised = [&](const SplitNorm& norm, const Matrix& rows, ScratchPlan::Part part) {
    norm.forward(context, {rows, own_rows(call), call.dtype}, part.in(memory));
    return part.in(memory);
  };
  if (query_norm_ && call.parts != Parts::keys_and_values) {
    own.queries = normalised(*query_norm_, own.queries, parts.queries);
  }
  if (key_norm_ && call.parts != Parts::queries) {
    own.keys = normalised(*key_norm_, own.keys, parts.keys);
  }
  return exchange_ ? exchange_->begin(context, call, own, parts.exchanged.in(memory).data) : own;
}

void AttentionSplit::finish(Context& context, const ExchangeCall& call, const AttentionRows& own,
                            std::byte* memory) const {
  if (exchange_) {
    exchange_->finish(context, call, own, layout(call).exchanged.in(memory).data);
  }
}

void AttentionSplit::prepare(Preparation& preparation, const ExchangeCall& call) const {
  if (query_norm_ && key_norm_) {
    query_norm_->prepare(preparation, own_rows(call), call.dtype);
    key_norm_->prepare(preparation, own_rows(call), call.dtype);
  }
  if (exchange_) {
    exchange_->prepare(preparation, call);
  }
}

std::int64_t AttentionSplit::own_rows(const ExchangeCall& call) const {
  return RowShare(call.rows, parallel_.context.get()).count;
}

AttentionSplit::Layout AttentionSplit::layout(const ExchangeCall& call) const {
  const std::int64_t normalised = normalises() ? most_rows(call.rows) : 0;
  ScratchPlan plan;
  return {.queries = plan.add(normalised, projected_.query * whole_.size, call.dtype),
          .keys = plan.add(normalised, projected_.key_value * whole_.size, call.dtype),
          .exchanged = plan.add(1, exchange_ ? exchange_->bytes(call) : 0),
          .bytes = plan.bytes()};
}

}  // namespace narrowgauge
