#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/attention_batch_impl.h"
#include "layers/batch_checks.h"
#include "layers/context_impl.h"
#include "layers/row_share.h"

namespace narrowgauge {
namespace {

std::optional<AttentionBatch> uncached_prompts(Context& context,
                                               const AttentionBatch::Impl::Request& request) {
  const auto is_whole = [&request](const AttentionBatch::Sequence& sequence) {
    return cached_tokens(sequence, &request.cache->ledger()) == 0;
  };
  if (std::ranges::none_of(request.cache->layers(), &CacheLayer::latent) ||
      !std::ranges::all_of(request.sequences, is_whole)) {
    return std::nullopt;
  }
  AttentionBatch::Sequences sequences(request.sequences.begin(), request.sequences.end());
  for (AttentionBatch::Sequence& sequence : sequences) {
    sequence.page_list.reset();
  }
  return AttentionBatch::uncached(context, sequences, request.options);
}

}  // namespace

AttentionBatch::Impl::Impl(Context& context, const Request& request)
    : device_(context.device()), context_ranks_(request.options.context_ranks) {
  const CacheLedger* ledger = nullptr;
  if (request.cache != nullptr) {
    request.cache->check_context("batch", context);
    cache_ = request.cache->shared_from_this();
    ledger = &cache_->ledger();
  }
  check_batch(request.form, request.sequences, ledger, request.options);
  for (const Sequence& sequence : request.sequences) {
    if (cache_ && !sequence.page_list && sequence.tokens > 0) {
      entries_.push_back({.sequence = sequence.index, .cached = cached_tokens(sequence, ledger)});
    }
  }

  PackedBatch packed(request.form, request.sequences, ledger, /*extra_words=*/0);
  ExtraTables::Source source = {.sequences = request.sequences,
                                .options = request.options,
                                .uncached = !cache_,
                                .layers = {}};
  if (request.appended != nullptr) {
    appended_ = request.appended->shared_from_this();
    source.layers = cache_->layers();
    without_cache_ = uncached_prompts(context, request);
  }
  extras_ = ExtraTables(packed, source);
  scratch_pages_ = packed.scratch_pages();
  memory_ = context.impl().lease(packed.bytes());

  // All that can fail for lack of memory comes before the cache changes.
  if (appended_) {
    append(context, packed);
  }
  tables_ = packed.upload(context, static_cast<std::byte*>(memory_.get()));
  cache_version_ = ledger != nullptr ? ledger->version() : 0;
  extras_.place(tables_.extra);
}

void AttentionBatch::Impl::append(Context& context, const PackedBatch& packed) {
  packed.append_to(context, *appended_);
  for (const Entry& entry : entries_) {
    appended_->store_log().expect(entry.sequence, entry.cached);
  }
}

void AttentionBatch::Impl::check_stored(const Caller& caller) const {
  for (const auto& [sequence, cached] : entries_) {
    const std::int64_t stored =
        cache_->store_log().first_missing(sequence, caller.layer).value_or(cached);
    require(stored >= cached, caller.operation, ": layer ", caller.layer,
            " of the cache never stored token ", stored, " of sequence ", sequence,
            ", as its call was refused, skipped or left out; truncate the sequence to ", stored,
            " tokens");
  }
}

void AttentionBatch::Impl::mark_stored(std::int64_t layer) const {
  if (!appended_) {
    return;
  }
  for (const Entry& entry : entries_) {
    appended_->store_log().settle(entry.sequence, layer);
  }
}

std::int64_t AttentionBatch::Impl::all_rows() const {
  const std::optional<PaddedRows> padding = extras_.padding();
  return padding ? traits().shape.sequences * padding->padded_tokens : traits().shape.tokens;
}

std::optional<DType> AttentionBatch::Impl::cache_dtype() const {
  return cache_ ? std::optional(cache_->dtype()) : std::nullopt;
}

std::int64_t AttentionBatch::Impl::scratch_bytes(const Caller& caller) const {
  return cache_ ? 0 : scratch_layout(caller).bytes();
}

LayerBatch AttentionBatch::Impl::view(const Caller& caller, std::byte* scratch) const {
  if (!cache_) {
    const LayerLayout layout = scratch_layout(caller);
    return {.traits = tables_.traits,
            .format = layout.format(),
            .tables = tables_.tables,
            .mask = tables_.mask,
            .cache = scratch != nullptr ? layout.pages_at(scratch) : CachePages{},
            .own_queries = extras_.own_queries()};
  }
  require(cache_->ledger().version() == cache_version_, caller.operation,
          ": the cache has changed since the batch was planned; plan another");
  require(cache_->dtype() == caller.dtype, caller.operation, ": the cache is for activations of ",
          cache_->dtype(), ", but they are ", caller.dtype);
  cache_->check_layer(caller.operation, caller.layer);
  check_suits(caller.operation, cache_->layers()[caller.layer], caller.needs);
  LayerBatch batch = tables_.for_layer(*cache_, caller.layer);
  batch.own_queries = extras_.own_queries();
  return batch;
}

LayerLayout AttentionBatch::Impl::scratch_layout(const Caller& caller) const {
  const CacheLayer& needs = caller.needs;
  const CacheLayer uncalibrated = {.key_value_heads = needs.key_value_heads,
                                   .key_size = needs.key_size,
                                   .value_size = needs.value_size,
                                   .latent = needs.latent,
                                   .codes = needs.codes};
  return {uncalibrated, caller.dtype, scratch_pages_};
}

AttentionBatch::AttentionBatch(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

AttentionBatch AttentionBatch::appending(Context& context, KvCache& cache,
                                         const Sequences& sequences,
                                         const AttentionBatchOptions& options) {
  const Impl::Request request = {.form = BatchForm::appending,
                                 .sequences = sequences,
                                 .options = options,
                                 .cache = &cache.impl(),
                                 .appended = &cache.impl()};
  return AttentionBatch(std::make_shared<const Impl>(context, request));
}

AttentionBatch AttentionBatch::reading(Context& context, const KvCache& cache,
                                       const Sequences& sequences,
                                       const AttentionBatchOptions& options) {
  const Impl::Request request = {.form = BatchForm::reading,
                                 .sequences = sequences,
                                 .options = options,
                                 .cache = &cache.impl()};
  return AttentionBatch(std::make_shared<const Impl>(context, request));
}

AttentionBatch AttentionBatch::uncached(Context& context, const Sequences& sequences,
                                        const AttentionBatchOptions& options) {
  const Impl::Request request = {.sequences = sequences, .options = options};
  return AttentionBatch(std::make_shared<const Impl>(context, request));
}

Device AttentionBatch::device() const {
  return impl_->device();
}

std::int64_t AttentionBatch::sequences() const {
  return impl_->traits().shape.sequences;
}

std::int64_t AttentionBatch::tokens() const {
  return impl_->traits().shape.tokens;
}

std::int64_t AttentionBatch::rows() const {
  return RowShare(impl_->all_rows(), impl_->context_ranks()).count;
}

std::int64_t AttentionBatch::first_row() const {
  return RowShare(impl_->all_rows(), impl_->context_ranks()).first;
}

}  // namespace narrowgauge
