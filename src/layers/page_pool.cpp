#include "layers/page_pool.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/arithmetic.h"

namespace narrowgauge {
namespace {

std::int64_t pool_size(const Mask& mask, const CacheOptions& options) {
  if (!mask.window) {
    return PagePool::full_size(options);
  }
  // Each sequence's run of kept tokens can leave most of a page unused at either end.
  const std::int64_t kept = round_up(mask.sink_tokens, options.page_tokens) + mask.sliding_keys() +
                            options.rewind_tokens + 2 * (options.page_tokens - 1);
  const std::int64_t pages =
      (options.sequences * kept + options.batch_tokens) / options.page_tokens;
  return std::min(pages, PagePool::full_size(options));
}

}  // namespace

PagePool::PagePool(const Mask& mask, const CacheOptions& options)
    : mask_(mask),
      page_tokens_(options.page_tokens),
      sink_pages_(pages_for(mask.sink_tokens)),
      pages_(pool_size(mask, options)),
      holdings_(options.sequences) {}

std::int64_t PagePool::full_size(const CacheOptions& options) {
  // Each further sequence can leave most of one more page unused.
  return ceil_div(options.tokens, options.page_tokens) + options.sequences - 1;
}

CacheMove::Slot PagePool::slot_of(std::int64_t sequence, std::int64_t token) const {
  const Holding& holding = holdings_[sequence];
  return {.page = holding.pages[place_of(holding, token / page_tokens_)],
          .index = static_cast<std::int32_t>(token % page_tokens_)};
}

void PagePool::write_table(std::int64_t sequence, std::int32_t* table) const {
  const Holding& holding = holdings_[sequence];
  const std::span pages(holding.pages);
  const std::int64_t sinks = std::min(sink_pages_, std::ssize(pages));
  std::ranges::copy(pages.first(sinks), table);
  std::ranges::copy(pages.subspan(sinks), table + sinks + holding.freed);
}

std::int64_t PagePool::needed_for(std::span<const Write> writes) const {
  std::int64_t needed = 0;
  // The last holder of a shared page keeps it.
  std::map<std::int32_t, std::int32_t> writers;
  for (const Write& write : writes) {
    const Holding& holding = holdings_[write.sequence];
    for (std::int64_t entry = write.first / page_tokens_; entry < pages_for(write.end); ++entry) {
      const std::int64_t place = place_of(holding, entry);
      if (place >= std::ssize(holding.pages)) {
        ++needed;
      } else if (const std::int32_t page = holding.pages[place]; holders_[page] > 1) {
        needed += ++writers[page] < holders_[page] ? 1 : 0;
      }
    }
  }
  return needed;
}

void PagePool::claim(const Write& write, std::int64_t length, std::vector<CacheMove::Move>& moves) {
  Holding& holding = holdings_[write.sequence];
  for (std::int64_t entry = write.first / page_tokens_; entry < pages_for(write.end); ++entry) {
    const std::int64_t place = place_of(holding, entry);
    if (place >= std::ssize(holding.pages)) {
      holding.pages.push_back(take());
    } else if (std::int32_t& page = holding.pages[place]; holders_[page] > 1) {
      --holders_[page];
      const std::int64_t used = std::min(page_tokens_, length - entry * page_tokens_);
      moves.push_back({.source = {.page = page},
                       .destination = {.page = take()},
                       .slots = static_cast<std::int32_t>(used)});
      page = moves.back().destination.page;
    }
  }
}

void PagePool::free_behind(std::int64_t sequence, std::int64_t index) {
  Holding& holding = holdings_[sequence];
  const std::int64_t count = mask_.first_key(index) / page_tokens_ - sink_pages_ - holding.freed;
  if (count > 0) {
    const auto first = holding.pages.begin() + sink_pages_;
    give_back({first, first + count});
    holding.pages.erase(first, first + count);
    holding.freed += count;
  }
}

bool PagePool::can_resume_at(std::int64_t sequence, std::int64_t index) const {
  const std::int64_t freed = holdings_[sequence].freed;
  return freed == 0 || pages_for(index) <= sink_pages_ ||
         mask_.first_key(index) / page_tokens_ >= sink_pages_ + freed;
}

void PagePool::shrink(std::int64_t sequence, std::int64_t length) {
  Holding& holding = holdings_[sequence];
  if (pages_for(length) <= sink_pages_) {
    holding.freed = 0;
  }
  const std::int64_t kept = pages_for(length) - holding.freed;
  give_back(std::span(holding.pages).subspan(kept));
  holding.pages.resize(kept);
}

void PagePool::fork(std::int64_t source, std::int64_t destination) {
  Holding twin = holdings_[source];
  hold(twin.pages);
  give_back(holdings_[destination].pages);
  holdings_[destination] = std::move(twin);
}

void PagePool::reorder(std::span<const std::int64_t> parents) {
  std::vector<Holding> children;
  children.reserve(parents.size());
  for (const std::int64_t parent : parents) {
    children.push_back(holdings_[parent]);
  }
  for (const Holding& child : children) {
    hold(child.pages);
  }
  for (const Holding& parent : holdings_) {
    give_back(parent.pages);
  }
  holdings_ = std::move(children);
}

std::int64_t PagePool::pages_for(std::int64_t tokens) const {
  return ceil_div(tokens, page_tokens_);
}

std::int64_t PagePool::place_of(const Holding& holding, std::int64_t entry) const {
  return entry < sink_pages_ ? entry : entry - holding.freed;
}

std::int32_t PagePool::take() {
  if (returned_count_ == 0) {
    returned_.emplace_back();
    holders_.push_back(1);
    return static_cast<std::int32_t>(holders_.size() - 1);
  }
  const std::int32_t page = returned_[--returned_count_];
  holders_[page] = 1;
  return page;
}

void PagePool::hold(std::span<const std::int32_t> pages) {
  for (const std::int32_t page : pages) {
    ++holders_[page];
  }
}

void PagePool::give_back(std::span<const std::int32_t> pages) {
  for (const std::int32_t page : pages) {
    if (--holders_[page] == 0) {
      returned_[returned_count_++] = page;
    }
  }
}

}  // namespace narrowgauge
