#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/attention_batch_impl.h"
#include "layers/batch_checks.h"
#include "layers/context_impl.h"

namespace narrowgauge {
namespace {

/// The two tables of `Padding`, one after the other.
void write_padding(BatchSequences sequences, std::int64_t padded_tokens,
                   std::span<std::int32_t> words) {
  const std::span packed_rows = words.last(sequences.size() * padded_tokens);
  std::ranges::fill(packed_rows, static_cast<std::int32_t>(words.size() - packed_rows.size()));
  std::int32_t token = 0;
  for (std::int64_t number = 0; number < std::ssize(sequences); ++number) {
    const std::int64_t first = number * padded_tokens;
    for (std::int64_t row = first; row < first + sequences[number].tokens; ++row) {
      words[token] = static_cast<std::int32_t>(row);
      packed_rows[row] = token++;
    }
  }
}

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

AttentionBatch::Impl::Impl(Context& context, const Request& request) : device_(context.device()) {
  const CacheLedger* ledger = nullptr;
  if (request.cache != nullptr) {
    request.cache->check_context("batch", context);
    cache_ = request.cache->shared_from_this();
    ledger = &cache_->ledger();
  }
  check_batch(request.form, request.sequences, ledger, request.options);
  const std::optional<std::int64_t> padded_tokens = request.options.padded_tokens;
  std::int64_t padding_words = 0;
  for (const Sequence& sequence : request.sequences) {
    lengths_.push_back(sequence.tokens);
    scratch_pages_ += ceil_div(sequence.tokens, PackedBatch::kScratchPageTokens);
    padding_words += padded_tokens ? sequence.tokens + *padded_tokens : 0;
  }

  PackedBatch packed(request.form, request.sequences, ledger, padding_words);
  if (padded_tokens) {
    write_padding(request.sequences, *padded_tokens, packed.extra());
  }
  vision_ = VisionRows::of(request.sequences, request.options);
  const std::int64_t vision_offset = packed.add_extra(vision_ ? vision_->words() : 0);
  if (vision_) {
    vision_->write(packed.extra().subspan(vision_offset));
  }
  std::vector<std::pair<Window, std::int64_t>> shift_offsets;
  if (request.appended != nullptr) {
    for (const Window& window : outgrown_windows(cache_->layers(), packed.shape())) {
      const std::int64_t offset = packed.add_extra(WindowShift::words(packed.shape()));
      WindowShift::write(window, packed.on_host(), packed.extra().subspan(offset));
      shift_offsets.emplace_back(window, offset);
    }
    without_cache_ = uncached_prompts(context, request);
  }
  const std::int64_t counts_offset = packed.add_extra(cache_ ? 0 : std::ssize(lengths_));
  if (!cache_) {
    std::ranges::copy(lengths_, packed.extra().subspan(counts_offset).begin());
  }
  memory_ = context.impl().lease(packed.bytes());

  // All that can fail for lack of memory comes before the cache changes.
  if (request.appended != nullptr) {
    packed.append_to(context, *request.appended);
  }
  tables_ = packed.upload(context, static_cast<std::byte*>(memory_.get()));
  cache_version_ = ledger != nullptr ? ledger->version() : 0;
  if (padded_tokens) {
    padding_ = {.padded_tokens = *padded_tokens,
                .padded_rows = tables_.extra,
                .packed_rows = tables_.extra + packed.shape().tokens};
  }
  if (!cache_) {
    token_counts_ = tables_.extra + counts_offset;
  }
  if (vision_) {
    vision_->place(tables_.extra + vision_offset);
  }
  for (const auto& [window, offset] : shift_offsets) {
    shifts_.push_back(WindowShift::at(window, packed.shape(), tables_.extra + offset));
  }
}

std::optional<WindowShift> AttentionBatch::Impl::window_shift(const Window& window) const {
  const auto found = std::ranges::find_if(
      shifts_, [&window](const WindowShift& shift) { return are_alike(shift.window, window); });
  return found != shifts_.end() ? std::optional(*found) : std::nullopt;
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
            .cache = scratch != nullptr ? layout.pages_at(scratch) : CachePages{}};
  }
  require(cache_->ledger().version() == cache_version_, caller.operation,
          ": the cache has changed since the batch was planned; plan another");
  require(cache_->dtype() == caller.dtype, caller.operation, ": the cache is for activations of ",
          cache_->dtype(), ", but they are ", caller.dtype);
  cache_->check_layer(caller.operation, caller.layer);
  check_suits(caller.operation, cache_->layers()[caller.layer], caller.needs);
  return tables_.for_layer(*cache_, caller.layer);
}

LayerLayout AttentionBatch::Impl::scratch_layout(const Caller& caller) const {
  const CacheLayer& needs = caller.needs;
  const CacheLayer uncalibrated = {.key_value_heads = needs.key_value_heads,
                                   .key_size = needs.key_size,
                                   .value_size = needs.value_size,
                                   .latent = needs.latent,
                                   .codes = needs.codes};
  return {uncalibrated,
          caller.dtype,
          {.count = scratch_pages_, .tokens = PackedBatch::kScratchPageTokens}};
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
  const std::optional<Impl::Padding>& padding = impl_->padding();
  return padding ? sequences() * padding->padded_tokens : tokens();
}

}  // namespace narrowgauge
