#pragma once

#include "integers.h"

namespace narrowgauge::device {

/// A packed batch and one layer's cache; see `BatchTables` and `CachePages`.
struct PagedBatch {
  const i32* first_token;
  const i32* cached;
  const i32* page_table;
  i64 table_stride;
  void* keys;
  void* values;
  int key_value_heads;
  int head_size;
  /// The base-2 logarithm of a page's tokens.
  int page_shift;

  /// The slot of a sequence's token in head 0, counted in heads' worth of elements.
  [[nodiscard]] i64 slot(int sequence, int token) const {
    const i64 page = page_table[sequence * table_stride + (token >> page_shift)];
    return ((page * key_value_heads) << page_shift) + (token & ((1 << page_shift) - 1));
  }

  /// A head of that slot, with the keys or the values seen as rows of one head each.
  [[nodiscard]] i64 row(i64 slot, int head) const { return slot + (i64{head} << page_shift); }

  /// Where that row starts, in elements.
  [[nodiscard]] i64 offset(i64 slot, int head) const { return row(slot, head) * head_size; }
};

}  // namespace narrowgauge::device
