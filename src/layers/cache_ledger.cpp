#include "layers/cache_ledger.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMinPageTokens = 16;
/// Of one head in one layer.
constexpr std::int64_t kMaxSlots = std::int64_t{1} << 32;

void check_option(std::string_view name, std::int64_t value, std::int64_t least,
                  std::int64_t most) {
  require(value >= least && value <= most, "cache: ", name, " must be from ", least, " to ", most,
          ", but is ", value);
}

CacheOptions resolved(CacheOptions options) {
  check_option("tokens", options.tokens, 1, CacheLedger::kMaxTokens);
  check_option("sequences", options.sequences, 1, CacheLedger::kMaxSequences);
  check_option("page_tokens", options.page_tokens, kMinPageTokens, CacheLedger::kMaxTokens);
  check_option("batch_tokens", options.batch_tokens, 1, CacheLedger::kMaxTokens);
  check_option("rewind_tokens", options.rewind_tokens, 0, CacheLedger::kMaxTokens);
  require(std::has_single_bit(static_cast<std::uint64_t>(options.page_tokens)),
          "cache: page_tokens must be a power of two, but is ", options.page_tokens);

  if (options.contiguous) {
    const auto tokens = static_cast<std::uint64_t>(std::max(options.tokens, kMinPageTokens));
    options.page_tokens = static_cast<std::int64_t>(std::bit_ceil(tokens));
  }
  const std::int64_t pages = PagePool::full_size(options);
  require(pages * options.page_tokens <= kMaxSlots, "cache: its pages may hold ", kMaxSlots,
          " tokens in all, but it would have ", pages, " of ", options.page_tokens);
  return options;
}

void check_path(std::span<const std::int32_t> path, std::int64_t candidates) {
  std::int64_t least = 0;
  for (const std::int32_t token : path) {
    require(token >= least && token < candidates, "keep_path: the path must ascend within the ",
            candidates, " tokens after the kept length, but has ", token, " where at least ", least,
            " is due");
    least = token + 1;
  }
}

/// What a full pool adds to the message.
std::string advice(const PagePool& pool, const CacheOptions& options) {
  if (pool.pages() == PagePool::full_size(options)) {
    return {};
  }
  return concat(" in the layers with a window of ", pool.mask().window.value_or(0),
                ", which have room for a batch of batch_tokens = ", options.batch_tokens);
}

}  // namespace

CacheLedger::CacheLedger(std::span<const CacheLayer> layers, const CacheOptions& options)
    : options_(resolved(options)), sequences_(options.sequences) {
  for (const CacheLayer& layer : layers) {
    const Mask mask = options.contiguous
                          ? Mask{}
                          : Mask{.window = layer.window, .sink_tokens = layer.sink_tokens};
    const auto found = std::ranges::find(pools_, mask, &PagePool::mask);
    pool_of_.push_back(found - pools_.begin());
    if (found == pools_.end()) {
      pools_.emplace_back(mask, options_);
    }
  }
}

std::int64_t CacheLedger::max_length() const {
  if (options_.contiguous) {
    return options_.tokens;
  }
  return std::min(PagePool::full_size(options_) * options_.page_tokens, kMaxTokens);
}

std::int64_t CacheLedger::length(std::int64_t sequence) const {
  check_sequence(sequence);
  return sequences_[sequence].length;
}

void CacheLedger::check_length(std::int64_t sequence, std::int64_t length) const {
  require(length <= max_length(), "cache: it is full: sequence ", sequence, " would reach ", length,
          " tokens, but there is room for ", max_length());
}

CacheLedger::Moves CacheLedger::grow(std::span<const Growth> growths) {
  std::vector<PagePool::Write> writes;
  writes.reserve(growths.size());
  for (const Growth& growth : growths) {
    const std::int64_t first = length(growth.sequence);
    check_length(growth.sequence, first + growth.tokens);
    writes.push_back({.sequence = growth.sequence, .first = first, .end = first + growth.tokens});
  }
  for (const PagePool& pool : pools_) {
    if (pool.needed_for(writes) > pool.free_pages()) {
      // On a copy, because a refusal must leave every sequence as far to rewind as it was.
      PagePool trial = pool;
      free_behind_window(trial);
      check_room(trial, writes, "the new tokens");
    }
  }

  for (PagePool& pool : pools_) {
    free_behind_window(pool);
  }
  Moves moves = claim(writes);
  for (const Growth& growth : growths) {
    sequences_[growth.sequence].length += growth.tokens;
    sequences_[growth.sequence].rope_length = growth.rope_length;
  }
  return moves;
}

void CacheLedger::truncate(std::int64_t sequence, std::int64_t length) {
  check_cut("truncate", sequence, length);
  cut(sequence, length);
}

CacheLedger::Moves CacheLedger::keep_path(std::int64_t sequence, std::int64_t length,
                                          std::span<const std::int32_t> path) {
  check_cut("keep_path", sequence, length);
  check_path(path, sequences_[sequence].length - length);
  const std::int64_t end = length + std::ssize(path);
  std::int64_t first_moved = length;
  while (first_moved < end && length + path[first_moved - length] == first_moved) {
    ++first_moved;
  }

  std::vector<PagePool::Write> writes;
  if (first_moved < end) {
    writes.push_back({.sequence = sequence, .first = first_moved, .end = end});
  }
  for (const PagePool& pool : pools_) {
    check_room(pool, writes, "copies of the shared pages that keep_path writes");
  }
  Moves moves = claim(writes);
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    for (std::int64_t token = first_moved; token < end; ++token) {
      moves[pool].push_back(
          {.source = pools_[pool].slot_of(sequence, length + path[token - length]),
           .destination = pools_[pool].slot_of(sequence, token)});
    }
  }
  cut(sequence, end);
  return moves;
}

void CacheLedger::check_cut(std::string_view operation, std::int64_t sequence,
                            std::int64_t length) const {
  const std::int64_t held = this->length(sequence);
  require(length >= 0 && length <= held, operation, ": sequence ", sequence, " holds ", held,
          " tokens, so it cannot be cut to ", length);
  require(can_resume_at(sequence, length), operation, ": sequence ", sequence,
          " cannot be cut from ", held, " to ", length,
          " tokens, as the pages of its window there have been freed; release it and run its "
          "tokens again, or raise rewind_tokens from ",
          options_.rewind_tokens);
}

void CacheLedger::cut(std::int64_t sequence, std::int64_t length) {
  if (length == sequences_[sequence].length) {
    return;
  }
  for (PagePool& pool : pools_) {
    pool.shrink(sequence, length);
  }
  sequences_[sequence].length = length;
  ++version_;
}

CacheLedger::Mark CacheLedger::mark(std::int64_t sequence) const {
  return {.sequence = sequence, .length = length(sequence), .rope_length = rope_length(sequence)};
}

void CacheLedger::restore(const Mark& mark) {
  cut(mark.sequence, can_resume_at(mark.sequence, mark.length) ? mark.length : 0);
  sequences_[mark.sequence].rope_length = mark.rope_length;
}

void CacheLedger::fork(std::int64_t source, std::int64_t destination) {
  check_sequence(source);
  check_sequence(destination);
  for (PagePool& pool : pools_) {
    pool.fork(source, destination);
  }
  sequences_[destination] = sequences_[source];
  ++version_;
}

void CacheLedger::reorder(std::span<const std::int64_t> parents) {
  require(std::ssize(parents) == sequences(), "reorder: each of the cache's ", sequences(),
          " sequences needs a parent, but there are ", parents.size());
  std::vector<Sequence> children;
  children.reserve(parents.size());
  for (const std::int64_t parent : parents) {
    check_sequence(parent);
    children.push_back(sequences_[parent]);
  }
  for (PagePool& pool : pools_) {
    pool.reorder(parents);
  }
  sequences_ = std::move(children);
  ++version_;
}

void CacheLedger::check_sequence(std::int64_t sequence) const {
  require(sequence >= 0 && sequence < sequences(), "cache: a sequence's number must be from 0 to ",
          sequences() - 1, ", but is ", sequence);
}

bool CacheLedger::can_resume_at(std::int64_t sequence, std::int64_t length) const {
  return std::ranges::all_of(
      pools_, [&](const PagePool& pool) { return pool.can_resume_at(sequence, length); });
}

void CacheLedger::free_behind_window(PagePool& pool) const {
  if (!pool.mask().window) {
    return;
  }
  for (std::int64_t sequence = 0; sequence < sequences(); ++sequence) {
    pool.free_behind(sequence, sequences_[sequence].length - options_.rewind_tokens);
  }
}

void CacheLedger::check_room(const PagePool& pool, std::span<const PagePool::Write> writes,
                             std::string_view subject) const {
  if (const std::int64_t needed = pool.needed_for(writes); needed > pool.free_pages()) {
    throw InvalidArgument(concat("cache: it is full: ", subject, " need ", needed,
                                 " more pages of ", options_.page_tokens, " tokens, but ",
                                 pool.free_pages(), " of ", pool.pages(), " are free",
                                 advice(pool, options_)));
  }
}

CacheLedger::Moves CacheLedger::claim(std::span<const PagePool::Write> writes) {
  Moves moves(pools_.size());
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    for (const PagePool::Write& write : writes) {
      pools_[pool].claim(write, sequences_[write.sequence].length, moves[pool]);
    }
  }
  ++version_;
  return moves;
}

}  // namespace narrowgauge
