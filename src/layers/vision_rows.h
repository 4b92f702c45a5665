#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "layers/packed_batch.h"

namespace narrowgauge {

/// Sorts a batch's rows so that each of two sets of projections gets adjacent ones: first those of
/// language and of padding, then those of vision, each in their order.
class VisionRows {
 public:
  /// Empty if no token is of vision.
  [[nodiscard]] static std::optional<VisionRows> of(BatchSequences sequences,
                                                    const AttentionBatchOptions& options);

  [[nodiscard]] std::int64_t rows() const { return std::ssize(before_) - 1; }

  /// The rows of vision among `[begin, end)`.
  [[nodiscard]] std::int64_t count(std::int64_t begin, std::int64_t end) const {
    return before_[end] - before_[begin];
  }

  [[nodiscard]] std::int64_t words() const { return 2 * rows(); }
  void write(std::span<std::int32_t> words) const;
  /// Tells where those words now are, in device memory.
  void place(const std::int32_t* words) { words_ = words; }

  /// `[rows]`: the row that is sorted to each place, and the reverse.
  [[nodiscard]] const std::int32_t* sorted_rows() const { return words_; }
  [[nodiscard]] const std::int32_t* places() const { return words_ + rows(); }

 private:
  /// For each row and the end: the rows of vision before it.
  std::vector<std::int32_t> before_ = {0};
  const std::int32_t* words_ = nullptr;
};

}  // namespace narrowgauge
