#pragma once

#include <cstdint>
#include <vector>

#include "ops/rig.h"

namespace narrowgauge::test {

[[nodiscard]] BatchShape shape_of(const std::vector<Sequence>& sequences);

/// The keys that the cache must hold for a sequence's new tokens, in ascending order.
[[nodiscard]] std::vector<std::int64_t> held_keys(const Sequence& sequence, const Mask& mask);

/// The tables of a batch whose pages lie shuffled in a pool with some to spare.
class PagedBatch {
 public:
  /// The tables leave out the pages that `mask` hides from every new token.
  PagedBatch(const std::vector<Sequence>& sequences, const Heads& heads, std::int64_t page_tokens,
             const Mask& mask = {}, const Paging& paging = {});

  /// The rows of a pool, each of which is one slot of one head.
  [[nodiscard]] std::int64_t slots() const;

  /// Of the keys, and of values that are no narrower.
  [[nodiscard]] Shape pool_shape() const { return {slots(), heads_.size}; }

  /// The row of the pool that holds a token.
  [[nodiscard]] std::int64_t slot(std::int64_t sequence, std::int64_t head,
                                  std::int64_t token) const;

  [[nodiscard]] BatchTables place(Rig& rig, std::int32_t position_offset = 0) const;

  /// What a kernel is given for pools of `slots()` rows. Those of latent values are ignored.
  [[nodiscard]] CachePages address(const CachePages& pools, const CacheFormat& format,
                                   DType activations) const;

 private:
  Heads heads_;
  std::int64_t page_tokens_ = 0;
  std::int64_t pages_ = 0;
  /// The number that the page table gives to the pool's first page.
  std::int32_t first_page_ = 0;
  std::int64_t table_stride_ = 0;
  std::vector<std::int32_t> first_token_ = {0};
  std::vector<std::int32_t> cached_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> sequence_of_;
  std::vector<std::int32_t> indices_;
  std::vector<std::int32_t> page_table_;
};

}  // namespace narrowgauge::test
