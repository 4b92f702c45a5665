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

std::int64_t KvCache::Impl::length(std::int64_t sequence) const {
  require(sequence >= 0 && sequence < sequences(), "cache: a sequence's number must be from 0 to ",
          sequences() - 1, ", but is ", sequence);
  return sequences_[sequence].length;
}

std::span<const std::int32_t> KvCache::Impl::pages_of(std::int64_t sequence) const {
  return sequences_[sequence].pages;
}

void KvCache::Impl::extend(std::int64_t sequence, std::int64_t tokens) {
  const std::int64_t new_length = length(sequence) + tokens;
  std::vector<std::int32_t>& pages = sequences_[sequence].pages;
  const std::int64_t needed = pages_for(new_length) - std::ssize(pages);
  require(needed <= std::ssize(free_pages_), "cache: it is full: to reach ", new_length,
          " tokens, sequence ", sequence, " needs ", needed, " more pages of ",
          CacheLayout::kPageTokens, " tokens, but ", free_pages_.size(), " of ", pages_,
          " are free");

  pages.insert(pages.end(), free_pages_.rbegin(), free_pages_.rbegin() + needed);
  free_pages_.resize(free_pages_.size() - needed);
  sequences_[sequence].length = new_length;
}

void KvCache::Impl::shrink(std::int64_t sequence, std::int64_t length) noexcept {
  std::vector<std::int32_t>& pages = sequences_[sequence].pages;
  while (std::ssize(pages) > pages_for(length)) {
    free_pages_.push_back(pages.back());
    pages.pop_back();
  }
  sequences_[sequence].length = length;
}

CacheTransaction::~CacheTransaction() {
  while (!undo_.empty()) {
    const Undo& undo = undo_.back();
    cache_.shrink(undo.sequence, undo.length);
    cache_.set_rope_length(undo.sequence, undo.rope_length);
    undo_.pop_back();
  }
}

void CacheTransaction::extend(std::int64_t sequence, std::int64_t tokens,
                              std::int64_t rope_length) {
  undo_.push_back({.sequence = sequence,
                   .length = cache_.length(sequence),
                   .rope_length = cache_.rope_length(sequence)});
  cache_.extend(sequence, tokens);
  cache_.set_rope_length(sequence, rope_length);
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

}  // namespace narrowgauge
