#include "layers/batch_checks.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

using Sequence = AttentionBatch::Sequence;

constexpr std::int64_t kMaxTokens = CacheLedger::kMaxTokens;

class SequenceCheck {
 public:
  SequenceCheck(BatchForm form, const CacheLedger* ledger, const Sequence& sequence,
                std::size_t number)
      : form_(form), ledger_(ledger), sequence_(sequence), number_(number) {}

  void run() const {
    check_count("tokens", sequence_.tokens);
    check_count("planned_length", sequence_.planned_length);
    check_count("prefix_length", sequence_.prefix_length);
    if (sequence_.page_list) {
      check_page_list(*sequence_.page_list);
    }
    check_count("the length with the new tokens",
                cached_tokens(sequence_, ledger_) + sequence_.tokens);
    if (form_ == BatchForm::appending && !sequence_.page_list) {
      ledger_->check_length(sequence_.index, keys());
    }
    expect(keys() > 0 || sequence_.tokens == 0, "it has queries, but no keys are cached for it");
    check_positions();
    check_masks();
    check_tree();
    expect(sequence_.vision.empty() || std::ssize(sequence_.vision) == sequence_.tokens,
           "vision must have a flag for each of its ", sequence_.tokens, " tokens, but has ",
           sequence_.vision.size());
  }

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... message) const {
    require(condition, "batch: entry ", number_, ": ", message...);
  }

  [[nodiscard]] std::int64_t keys() const { return key_count(sequence_, form_, ledger_); }

  void check_count(std::string_view name, std::int64_t count) const {
    expect(count >= 0 && count <= kMaxTokens, name, " must be from 0 to ", kMaxTokens, ", but is ",
           count);
  }

  void check_page_list(const AttentionBatch::PageList& list) const {
    expect(ledger_ != nullptr, "a page list needs a cache");
    const PagePool& pool = ledger_->pools().front();
    expect(ledger_->pools().size() == 1 && !pool.mask().window && pool.free_pages() == pool.pages(),
           "a page list needs a cache without windows that holds no sequence of its own");
    check_count("the page list's cached tokens", list.cached);

    const std::int64_t page_tokens = ledger_->options().page_tokens;
    expect(std::ssize(list.pages) >= ceil_div(keys(), page_tokens), keys(), " tokens need ",
           ceil_div(keys(), page_tokens), " pages of ", page_tokens, ", but the list has ",
           list.pages.size());
    for (const std::int32_t page : list.pages) {
      expect(page >= 0 && page < pool.pages(), "a page's number must be from 0 to ",
             pool.pages() - 1, ", but is ", page);
    }
  }

  void check_positions() const {
    const std::int64_t count = std::ssize(sequence_.positions);
    const std::int64_t tokens = sequence_.tokens;
    expect(count == 0 || (count <= PackedBatch::kPositionAxes * tokens && count % tokens == 0),
           "positions must be [axes, ", tokens, "] with up to ", PackedBatch::kPositionAxes,
           " axes, but there are ", count);
    for (const std::int32_t position : sequence_.positions) {
      check_count("a position", position);
    }
  }

  void check_masks() const {
    const auto check_size = [this](std::string_view name, std::int64_t size, std::int64_t rows,
                                   std::int64_t columns) {
      expect(size == 0 || size == rows * columns, "with ", keys(), " keys, ", name, " must have ",
             rows, " x ", columns, " elements, but has ", size);
    };
    check_size("key_mask", std::ssize(sequence_.key_mask), 1, keys());
    check_size("mask", std::ssize(sequence_.mask), sequence_.tokens, keys());
    check_size("packed_mask", std::ssize(sequence_.packed_mask), sequence_.tokens,
               ceil_div(keys(), 32));
    expect(sequence_.mask.empty() || sequence_.packed_mask.empty(),
           "it may have a mask or a packed_mask, but has both");
    expect(
        form_ != BatchForm::reading || (sequence_.prefix_length == 0 && sequence_.parents.empty()),
        "queries that only read have no place among the keys, and so no prefix or parents");
    expect(sequence_.prefix_length <= keys() || sequence_.tokens == 0, "a prefix of ",
           sequence_.prefix_length, " tokens must come in one step, but it has only ", keys());
  }

  void check_tree() const {
    const std::span parents = sequence_.parents;
    expect(parents.empty() || std::ssize(parents) == sequence_.tokens, "each of its ",
           sequence_.tokens, " tokens needs a parent, but there are ", parents.size());
    for (std::int64_t token = 0; token < std::ssize(parents); ++token) {
      expect(parents[token] >= -1 && parents[token] < token, "the parent of token ", token,
             " must be an earlier token or -1, but is ", parents[token]);
    }
  }

  BatchForm form_;
  const CacheLedger* ledger_;
  const Sequence& sequence_;
  std::size_t number_;
};

void check_distinct(BatchSequences sequences, const CacheLedger& ledger) {
  std::vector<bool> seen(ledger.sequences());
  for (const Sequence& sequence : sequences) {
    if (!sequence.page_list) {
      require(!seen[sequence.index], "batch: it names sequence ", sequence.index, " twice");
      seen[sequence.index] = true;
    }
  }
}

/// Callers may share pages among their lists, but only one may write to each.
void check_written_pages(BatchSequences sequences, std::int64_t page_tokens) {
  std::unordered_set<std::int32_t> written;
  for (const Sequence& sequence : sequences) {
    if (!sequence.page_list || sequence.tokens == 0) {
      continue;
    }
    const auto& [cached, pages] = *sequence.page_list;
    const std::int64_t end = ceil_div(cached + sequence.tokens, page_tokens);
    for (std::int64_t entry = cached / page_tokens; entry < end; ++entry) {
      require(written.insert(pages[entry]).second, "batch: it would write to page ", pages[entry],
              " twice");
    }
  }
}

/// One axis stands for all, so it goes with any number.
void check_axes(BatchSequences sequences) {
  std::int64_t several = 0;
  for (const Sequence& sequence : sequences) {
    if (std::ssize(sequence.positions) > sequence.tokens) {
      const std::int64_t axes = std::ssize(sequence.positions) / sequence.tokens;
      require(several == 0 || axes == several,
              "batch: its sequences must agree in the axes of their positions, got ", several,
              " and ", axes);
      several = axes;
    }
  }
}

void check_mixture(BatchSequences sequences) {
  const auto has_list = [](const Sequence& sequence) { return sequence.page_list.has_value(); };
  require(std::ranges::none_of(sequences, has_list) || std::ranges::all_of(sequences, has_list),
          "batch: either all sequences have page lists, or none");

  const auto has_tree = [](const Sequence& sequence) { return !sequence.parents.empty(); };
  const auto excludes_trees = [](const Sequence& sequence) {
    return sequence.prefix_length > 0 || !sequence.mask.empty() || !sequence.packed_mask.empty();
  };
  require(
      std::ranges::none_of(sequences, has_tree) || std::ranges::none_of(sequences, excludes_trees),
      "batch: draft trees cannot share one with a mask, a packed_mask or a prefix");
}

void check_rows(BatchSequences sequences, const AttentionBatchOptions& options) {
  const std::int64_t width = options.padded_tokens.value_or(kMaxTokens);
  require(width >= 0 && width <= kMaxTokens, "batch: padded_tokens must be from 0 to ", kMaxTokens,
          ", but is ", width);
  std::int64_t rows = 0;
  for (const Sequence& sequence : sequences) {
    require(sequence.tokens <= width, "batch: a sequence of ", sequence.tokens,
            " tokens does not fit padded_tokens = ", width);
    rows += options.padded_tokens.value_or(sequence.tokens);
  }
  require(rows <= kMaxTokens, "batch: it may have ", kMaxTokens, " rows, but has ", rows);
}

}  // namespace

void check_batch(BatchForm form, BatchSequences sequences, const CacheLedger* ledger,
                 const AttentionBatchOptions& options) {
  require(std::ssize(sequences) <= CacheLedger::kMaxSequences, "batch: it may have ",
          CacheLedger::kMaxSequences, " sequences, but has ", sequences.size());
  for (std::size_t number = 0; number < sequences.size(); ++number) {
    SequenceCheck(form, ledger, sequences[number], number).run();
  }
  if (form == BatchForm::appending) {
    check_distinct(sequences, *ledger);
    check_written_pages(sequences, ledger->options().page_tokens);
  }
  check_axes(sequences);
  check_mixture(sequences);
  check_rows(sequences, options);
}

}  // namespace narrowgauge
