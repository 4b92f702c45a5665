#include "layers/query_runs.h"

#include <algorithm>
#include <span>

namespace narrowgauge {

QueryRuns::QueryRuns(PackedBatch& packed, BatchSequences sequences,
                     const AttentionBatchOptions& options)
    : sequences_(std::ssize(sequences)) {
  const std::optional<std::int64_t> padded = options.padded_tokens;
  const RowShare share(padded ? *padded * sequences_ : packed.shape().tokens,
                       options.context_ranks.get());
  std::vector<Cut> cuts;
  std::int64_t row = 0;
  for (const AttentionBatch::Sequence& sequence : sequences) {
    const auto tokens_before = [&](std::int64_t limit) {
      return std::clamp<std::int64_t>(limit - row, 0, sequence.tokens);
    };
    const std::int64_t begin = tokens_before(share.first);
    const std::int64_t end = tokens_before(share.first + share.count);
    cuts.push_back({.before = begin, .own = end - begin, .after = sequence.tokens - end});
    row += padded.value_or(sequence.tokens);
  }
  add_run(packed, cuts, /*goes_on=*/false);
  add_run(packed, cuts, /*goes_on=*/true);
}

void QueryRuns::add_run(PackedBatch& packed, const std::vector<Cut>& cuts, bool goes_on) {
  const std::int64_t offset = packed.add_extra(2 * sequences_ + 1);
  const std::span first_token = packed.extra().subspan(offset, sequences_ + 1);
  const std::span cached = packed.extra().subspan(offset + sequences_ + 1, sequences_);
  const BatchTables whole = packed.on_host().tables;

  QueryRun run;
  for (std::int64_t number = 0; number < sequences_; ++number) {
    const Cut& cut = cuts[number];
    const std::int64_t own = (cut.after > 0) == goes_on ? cut.own : 0;
    if (own > 0 && run.tokens == 0) {
      run.first = whole.first_token[number] + cut.before;
      run.shift = cut.after;
    }
    run.tokens += own;
    run.max_new_tokens = std::max(run.max_new_tokens, own);
    first_token[number + 1] = static_cast<std::int32_t>(run.tokens);
    const std::int64_t others = whole.cached[number] + cut.before + cut.after;
    cached[number] = static_cast<std::int32_t>(own > 0 ? others : 0);
  }
  if (run.tokens > 0) {
    runs_.push_back(run);
    offsets_.push_back(offset);
  }
}

void QueryRuns::place(const std::int32_t* words) {
  for (std::size_t index = 0; index < runs_.size(); ++index) {
    QueryRun& run = runs_[index];
    run.first_token = words + offsets_[index];
    run.cached = run.first_token + sequences_ + 1;
  }
}

}  // namespace narrowgauge
