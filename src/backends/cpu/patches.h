#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/blocks.h"

// How a `BlockView` is cut up. Whatever the axis, a row is lines of elements that lie side by side
// and have a scale each, and a run of lines shares those scales. Along the last axis a line is one
// element.
namespace narrowgauge::cpu {

/// Whole runs of lines, which can be quantized apart from all others.
struct Patch {
  /// The most elements in a piece, and the most scales in a patch. Even, like every cut between
  /// elements, so that no byte of 4-bit codes is split.
  static constexpr std::int64_t kCapacity = 1024;

  /// Consecutive lines, with no gap between them.
  struct Piece {
    std::int64_t first_line = 0;
    std::int64_t lines = 0;
    /// Within the row.
    std::int64_t first_element = 0;
    std::int64_t elements = 0;
  };

  std::int64_t row = 0;
  /// Both within the row.
  std::int64_t first_element = 0;
  std::int64_t first_scale = 0;
  std::int64_t lines = 0;
  std::int64_t run_lines = 0;
  /// The elements of a line that belong to the patch, and all of them.
  std::int64_t width = 0;
  std::int64_t stride = 0;

  [[nodiscard]] std::int64_t scales() const { return ceil_div(lines, run_lines) * width; }
  [[nodiscard]] std::int64_t pieces() const { return ceil_div(lines, piece_lines()); }

  [[nodiscard]] Piece piece(std::int64_t index) const {
    const std::int64_t first_line = index * piece_lines();
    const std::int64_t count = std::min(piece_lines(), lines - first_line);
    return {.first_line = first_line,
            .lines = count,
            .first_element = first_element + first_line * stride,
            .elements = count * width};
  }

 private:
  [[nodiscard]] std::int64_t piece_lines() const { return width < stride ? 1 : kCapacity / width; }
};

/// The patches of a view, row after row.
class Patches {
 public:
  explicit Patches(const BlockView& view)
      : stride_(view.shares_scales() ? 1 : view.inner),
        lines_(view.axis * view.inner / stride_),
        run_lines_(std::min(view.block_size(), view.axis) * view.inner / stride_),
        slices_(ceil_div(stride_, Patch::kCapacity)) {
    const std::int64_t runs = std::max<std::int64_t>(Patch::kCapacity / (run_lines_ * stride_), 1);
    patch_lines_ = runs * run_lines_;
    if (stride_ == 1 && patch_lines_ % 2 == 1) {
      patch_lines_ += runs == 1 ? run_lines_ : -run_lines_;
    }
    if (view.shares_scales() && view.blocks() == 1) {
      // A single scale is given, not measured, so its run can be cut.
      patch_lines_ = Patch::kCapacity;
    }
    per_row_ = ceil_div(lines_, patch_lines_) * slices_;
  }

  [[nodiscard]] std::int64_t per_row() const { return per_row_; }

  /// Of the largest.
  [[nodiscard]] std::int64_t elements() const {
    return std::min(patch_lines_, lines_) * std::min(stride_, Patch::kCapacity);
  }

  [[nodiscard]] Patch at(std::int64_t row, std::int64_t index) const {
    const std::int64_t first_line = index / slices_ * patch_lines_;
    const std::int64_t offset = index % slices_ * Patch::kCapacity;
    return {.row = row,
            .first_element = first_line * stride_ + offset,
            .first_scale = first_line / run_lines_ * stride_ + offset,
            .lines = std::min(patch_lines_, lines_ - first_line),
            .run_lines = run_lines_,
            .width = std::min(Patch::kCapacity, stride_ - offset),
            .stride = stride_};
  }

 private:
  std::int64_t stride_;
  std::int64_t lines_;
  std::int64_t run_lines_;
  /// The patches across a line.
  std::int64_t slices_;
  std::int64_t patch_lines_ = 0;
  std::int64_t per_row_ = 0;
};

}  // namespace narrowgauge::cpu
