#include "ops/paged_batch.h"

#include <algorithm>
#include <bit>
#include <set>

#include "support/data.h"

namespace narrowgauge::test {
namespace {

/// Following an unused entry leads far outside the pool.
constexpr std::int32_t kNoPage = 1 << 30;

constexpr std::int32_t kSparePages = 3;

/// A power of two, which keeps a pool's alignment.
std::int32_t first_far_page(const Heads& heads, std::int64_t page_tokens) {
  const std::int64_t page_elements = heads.key_value * page_tokens * heads.value_size();
  const std::uint64_t pages = ceil_div(std::int64_t{1} << 32, page_elements);
  return static_cast<std::int32_t>(std::bit_ceil(pages));
}

/// An address outside any allocation, which pointer arithmetic may not form.
template <class T>
T* moved_back(T* pointer, std::int64_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return pointer == nullptr ? nullptr : std::bit_cast<T*>(address - bytes);
}

}  // namespace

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
                       std::int64_t page_tokens, const Mask& mask, const Paging& paging)
    : heads_(heads),
      page_tokens_(page_tokens),
      first_page_(paging.far ? first_far_page(heads, page_tokens) : 0),
      table_stride_(ceil_div(shape_of(sequences).max_keys, page_tokens) + 1),
      page_table_(sequences.size() * table_stride_, kNoPage) {
  std::set<std::int64_t> used_entries;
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
      used_entries.insert(index * table_stride_ + key / page_tokens);
    }
  }

  pages_ = std::ssize(used_entries) + kSparePages;
  std::vector<std::int32_t> free_pages = Random(paging.seed).permutation(pages_);
  for (const std::int64_t entry : used_entries) {
    page_table_[entry] = first_page_ + free_pages.back();
    free_pages.pop_back();
  }
}

std::int64_t PagedBatch::slots() const {
  return pages_ * heads_.key_value * page_tokens_;
}

std::int64_t PagedBatch::slot(std::int64_t sequence, std::int64_t head, std::int64_t token) const {
  const std::int64_t page =
      page_table_[sequence * table_stride_ + token / page_tokens_] - first_page_;
  return (page * heads_.key_value + head) * page_tokens_ + token % page_tokens_;
}

CachePages PagedBatch::address(const CachePages& pools, const CacheFormat& format,
                               DType activations) const {
  const std::int64_t absent_slots = first_page_ * heads_.key_value * page_tokens_;
  const std::int64_t channel_bytes = bytes_of(format.element(activations), absent_slots);
  const std::int64_t scale_bytes = format.token_scales ? bytes_of(DType::f32, absent_slots) : 0;
  CachePages pages = {.keys = moved_back(pools.keys, channel_bytes * heads_.size),
                      .values = moved_back(pools.values, channel_bytes * heads_.value_size()),
                      .key_scales = moved_back(pools.key_scales, scale_bytes),
                      .value_scales = moved_back(pools.value_scales, scale_bytes)};
  if (format.latent) {
    pages.values = pages.keys;
    pages.value_scales = pages.key_scales;
  }
  return pages;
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
