#include <numeric>
#include <utility>

#include "core/check.h"
#include "layers/context_impl.h"
#include "layers/kv_cache_impl.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kPoolAlignment = 256;

std::int64_t pages_for(std::int64_t tokens) {
  return ceil_div(tokens, CacheLayout::kPageTokens);
}

}  // namespace

KvCache::Impl::Impl(const CacheLayout& layout, const CacheOptions& options) : layout_(layout) {
  require(options.tokens >= 1 && options.tokens <= kMaxTokens,
          "make_cache: tokens must be from 1 to ", kMaxTokens, ", but is ", options.tokens);
  require(options.sequences >= 1 && options.sequences <= kMaxSequences,
          "make_cache: sequences must be from 1 to ", kMaxSequences, ", but is ",
          options.sequences);

  // Each further sequence can leave most of one more page unused.
  pages_ = pages_for(options.tokens) + options.sequences - 1;
  memory_ = runtime_of(layout.device).allocate(bytes());
  sequences_.resize(options.sequences);
  holders_.resize(pages_);
  free_pages_.resize(pages_);
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

std::int64_t KvCache::Impl::pool_bytes() const {
  return round_up(pages_ * CacheLayout::kPageTokens * layout_.slot_bytes(), kPoolAlignment);
}

CachePages KvCache::Impl::layer(std::int64_t index) const {
  const std::int64_t pool = pool_bytes();
  std::byte* keys = static_cast<std::byte*>(memory_.get()) + 2 * index * pool;
  return {.keys = keys, .values = keys + pool};
}

void KvCache::Impl::check_sequence(std::int64_t sequence) const {
  require(sequence >= 0 && sequence < sequences(), "cache: a sequence's number must be from 0 to ",
          sequences() - 1, ", but is ", sequence);
}

std::int64_t KvCache::Impl::length(std::int64_t sequence) const {
  check_sequence(sequence);
  return sequences_[sequence].length;
}

std::span<const std::int32_t> KvCache::Impl::pages_of(std::int64_t sequence) const {
  return sequences_[sequence].pages;
}

std::int32_t KvCache::Impl::take_page() noexcept {
  const std::int32_t page = free_pages_.back();
  free_pages_.pop_back();
  holders_[page] = 1;
  return page;
}

void KvCache::Impl::give_back(std::int32_t page) noexcept {
  if (--holders_[page] == 0) {
    free_pages_.push_back(page);
  }
}

std::optional<KvCache::Impl::PageCopy> KvCache::Impl::extend(std::int64_t sequence,
                                                             std::int64_t tokens) {
  const std::int64_t old_length = length(sequence);
  const std::int64_t new_length = old_length + tokens;
  std::vector<std::int32_t>& pages = sequences_[sequence].pages;
  const bool writes_to_shared_page =
      tokens > 0 && old_length % CacheLayout::kPageTokens != 0 && holders_[pages.back()] > 1;
  const std::int64_t needed =
      pages_for(new_length) - std::ssize(pages) + (writes_to_shared_page ? 1 : 0);
  require(needed <= free_pages(), "cache: it is full: to reach ", new_length, " tokens, sequence ",
          sequence, " needs ", needed, " more pages of ", CacheLayout::kPageTokens, " tokens, but ",
          free_pages(), " of ", pages_, " are free");

  pages.reserve(pages_for(new_length));
  std::optional<PageCopy> copy;
  if (writes_to_shared_page) {
    copy = {.source = pages.back(), .destination = take_page()};
    give_back(copy->source);
    pages.back() = copy->destination;
  }
  while (std::ssize(pages) < pages_for(new_length)) {
    pages.push_back(take_page());
  }
  sequences_[sequence].length = new_length;
  return copy;
}

void KvCache::Impl::copy_page(Context& context, const PageCopy& copy) const {
  const std::int64_t page_bytes = CacheLayout::kPageTokens * layout_.slot_bytes();
  for (std::int64_t index = 0; index < layout_.layers; ++index) {
    const CachePages pools = layer(index);
    for (std::byte* pool : {pools.keys, pools.values}) {
      const std::span source(pool + copy.source * page_bytes, page_bytes);
      context.impl().runtime().copy(source, pool + copy.destination * page_bytes,
                                    context.impl().stream());
    }
  }
}

void KvCache::Impl::abandon(std::int64_t sequence, const PageCopy& copy) noexcept {
  give_back(copy.destination);
  ++holders_[copy.source];
  sequences_[sequence].pages.back() = copy.source;
}

void KvCache::Impl::shrink(std::int64_t sequence, std::int64_t length) noexcept {
  std::vector<std::int32_t>& pages = sequences_[sequence].pages;
  while (std::ssize(pages) > pages_for(length)) {
    give_back(pages.back());
    pages.pop_back();
  }
  sequences_[sequence].length = length;
}

void KvCache::Impl::fork(std::int64_t source, std::int64_t destination) {
  check_sequence(source);
  check_sequence(destination);
  Sequence twin = sequences_[source];
  for (const std::int32_t page : twin.pages) {
    ++holders_[page];
  }
  shrink(destination, 0);
  sequences_[destination] = std::move(twin);
}

CacheTransaction::~CacheTransaction() {
  while (!undo_.empty()) {
    const Undo& undo = undo_.back();
    cache_.shrink(undo.sequence, undo.length);
    cache_.set_rope_length(undo.sequence, undo.rope_length);
    if (undo.pending_copy) {
      cache_.abandon(undo.sequence, *undo.pending_copy);
    }
    undo_.pop_back();
  }
}

void CacheTransaction::extend(std::int64_t sequence, std::int64_t tokens,
                              std::int64_t rope_length) {
  undo_.push_back({.sequence = sequence,
                   .length = cache_.length(sequence),
                   .rope_length = cache_.rope_length(sequence)});
  undo_.back().pending_copy = cache_.extend(sequence, tokens);
  cache_.set_rope_length(sequence, rope_length);
}

void CacheTransaction::copy_pages(Context& context) {
  for (Undo& undo : undo_) {
    if (undo.pending_copy) {
      cache_.copy_page(context, *undo.pending_copy);
      undo.pending_copy.reset();
    }
  }
}

KvCache::KvCache(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
KvCache::KvCache(KvCache&&) noexcept = default;
KvCache& KvCache::operator=(KvCache&&) noexcept = default;
KvCache::~KvCache() = default;

Device KvCache::device() const {
  return impl_->layout().device;
}

std::int64_t KvCache::sequences() const {
  return impl_->sequences();
}

std::int64_t KvCache::bytes() const {
  return impl_->bytes();
}

std::int64_t KvCache::length(std::int64_t sequence) const {
  return impl_->length(sequence);
}

void KvCache::truncate(std::int64_t sequence, std::int64_t length) {
  const std::int64_t held = impl_->length(sequence);
  require(length >= 0 && length <= held, "truncate: sequence ", sequence, " holds ", held,
          " tokens, so it cannot be cut to ", length);
  impl_->shrink(sequence, length);
}

void KvCache::fork(std::int64_t source, std::int64_t destination) {
  impl_->fork(source, destination);
}

}  // namespace narrowgauge
