#include "ops/paged_batch.h"

#include <algorithm>

#include "support/data.h"

namespace narrowgauge::test {

BatchShape shape_of(const std::vector<Sequence>& sequences) {
  BatchShape shape = {.sequences = std::ssize(sequences)};
  for (const Sequence& sequence : sequences) {
    shape.tokens += sequence.added;
    shape.max_new_tokens = std::max<std::int64_t>(shape.max_new_tokens, sequence.added);
    shape.max_keys = std::max<std::int64_t>(shape.max_keys, sequence.cached + sequence.added);
  }
  return shape;
}

std::vector<std::int64_t> held_keys(const Sequence& sequence, const Mask& mask) {
  const std::int64_t end =
      sequence.cached + (mask.extent == Mask::Extent::cross ? 0 : sequence.added);
  std::vector<std::int64_t> keys;
  for (std::int64_t key = 0; key < end; ++key) {
    if (key < mask.sink_tokens || key >= mask.first_key(sequence.cached)) {
      keys.push_back(key);
    }
  }
  return keys;
}

PagedBatch::PagedBatch(const std::vector<Sequence>& sequences, const Heads& heads,
                       std::int64_t page_tokens, const Mask& mask)
    : heads_(heads),
      page_tokens_(page_tokens),
      pages_(3),
      table_stride_(ceil_div(shape_of(sequences).max_keys, page_tokens) + 1) {
  for (const Sequence& sequence : sequences) {
    pages_ += ceil_div(sequence.cached + sequence.added, page_tokens);
  }
  std::vector<std::int32_t> free_pages = Random(21).permutation(pages_);

  // Following an unused entry leads far outside the pool.
  constexpr std::int32_t kNoPage = 1 << 30;
  page_table_.assign(sequences.size() * table_stride_, kNoPage);
  for (std::int32_t index = 0; index < std::ssize(sequences); ++index) {
    const auto [cached, added] = sequences[index];
    first_token_.push_back(first_token_.back() + added);
    cached_.push_back(cached);
    lengths_.push_back(cached + added);
    for (std::int32_t token = cached; token < cached + added; ++token) {
      sequence_of_.push_back(index);
      indices_.push_back(token);
    }
    for (const std::int64_t key : held_keys(sequences[index], mask)) {
      if (std::int32_t& page = page_table_[index * table_stride_ + key / page_tokens];
          page == kNoPage) {
        page = free_pages.back();
        free_pages.pop_back();
      }
    }
  }
}

Shape PagedBatch::pool_shape() const {
  return {pages_ * heads_.key_value * page_tokens_, heads_.size};
}

std::int64_t PagedBatch::slot(std::int64_t sequence, std::int64_t head, std::int64_t token) const {
  const std::int64_t page = page_table_[sequence * table_stride_ + token / page_tokens_];
  return (page * heads_.key_value + head) * page_tokens_ + token % page_tokens_;
}

BatchTables PagedBatch::place(Rig& rig, std::int32_t position_offset) const {
  std::vector<std::int32_t> positions = indices_;
  for (std::int32_t& position : positions) {
    position += position_offset;
  }
  return {.first_token = rig.input(first_token_),
          .cached = rig.input(cached_),
          .sequence_of = rig.input(sequence_of_),
          .positions = rig.input(positions),
          .lengths = rig.input(lengths_),
          .page_table = rig.input(page_table_),
          .table_stride = table_stride_};
}

}  // namespace narrowgauge::test
