#include "backends/cpu/simd/blocks.h"

#include <cstring>

#include "backends/cpu/parallel.h"
#include "backends/cpu/patches.h"
#include "backends/cpu/simd/block_scales.h"
#include "backends/cpu/simd/kernels.h"
#include "ops/scale_layouts.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// Room for the elements of a piece or the scales of a patch.
class PatchBuffer {
 public:
  [[nodiscard]] std::span<float> first(std::int64_t count) {
    return std::span(floats_).first(count);
  }

 private:
  alignas(kCacheLine) std::array<float, Patch::kCapacity + kSpanSlack> floats_;
};

using ScaleBytes = std::array<std::byte, Patch::kCapacity * sizeof(float)>;

/// Sets the slack too, which may then be computed with.
void fill_span(std::span<float> values, float value) {
  for (std::int64_t index = 0; index < std::ssize(values); index += kLanes) {
    store(splat(value), &values[index]);
  }
}

/// Calls `body(run, first, end)` with the lines of each run that lie in the piece, counted from the
/// piece's start.
template <class Body>
HWY_INLINE void for_each_run(const Patch& patch, const Patch::Piece& piece, const Body body) {
  std::int64_t run = piece.first_line / patch.run_lines;
  for (std::int64_t first = 0; first < piece.lines; ++run) {
    const std::int64_t end = std::min((run + 1) * patch.run_lines - piece.first_line, piece.lines);
    body(run, first, end);
    first = end;
  }
}

/// Raises `largest`, which has a number for each scale, to the magnitudes in a piece.
void measure_piece(const Patch patch, const Patch::Piece piece, std::span<const float> values,
                   std::span<float> largest) {
  if (patch.width == 1) {
    for_each_run(patch, piece, [&](std::int64_t run, std::int64_t first, std::int64_t end) {
      largest[run] = largest_magnitude(values.subspan(first, end - first), largest[run]);
    });
    return;
  }
  for_each_run(patch, piece, [&](std::int64_t run, std::int64_t first, std::int64_t end) {
    update_each(largest.subspan(run * patch.width, patch.width), [&](Floats old, std::int64_t at) {
      Floats found = splat(0.0F);
      for (std::int64_t line = first; line < end; ++line) {
        found = larger_magnitude(found, hn::Abs(load(&values[line * patch.width + at])));
      }
      return larger_magnitude(old, first_lanes(patch.width - at, found, 0));
    });
  });
}

/// From a number for each scale, a number for each element of a piece.
const float* spread(const Patch patch, const Patch::Piece piece, std::span<const float> numbers,
                    PatchBuffer& buffer) {
  if (patch.run_lines == 1 || piece.lines == 1) {
    return &numbers[piece.first_line / patch.run_lines * patch.width];
  }
  // Vectors that reach past a run or a line are overwritten by the next.
  const std::span<float> result = buffer.first(piece.elements);
  for_each_run(patch, piece, [&](std::int64_t run, std::int64_t first, std::int64_t end) {
    if (patch.width == 1) {
      fill_span(result.subspan(first, end - first), numbers[run]);
      return;
    }
    for (std::int64_t line = first; line < end; ++line) {
      for (std::int64_t at = 0; at < patch.width; at += kLanes) {
        store(load(&numbers[run * patch.width + at]), &result[line * patch.width + at]);
      }
    }
  });
  return result.data();
}

/// Where a patch's scales or zeros start, unless they are swizzled.
std::int64_t first_scale_of(const BlockView& view, const Patch& patch) {
  return patch.first_scale + (view.shares_scales() ? 0 : patch.row * view.blocks() * view.inner);
}

ScaleMatrix scale_matrix(const BlockView& view) {
  return {.layout = view.scale_layout, .rows = view.outer, .columns = view.blocks() * view.inner};
}

void put_scales(const BlockView view, const Patch patch, const ScaleBytes& bytes, void* scales) {
  auto* all = static_cast<std::byte*>(scales);
  const DType type = view.quantization.scale_type;
  if (view.scale_layout == ScaleLayout::row_major) {
    std::memcpy(all + bytes_of(type, first_scale_of(view, patch)), bytes.data(),
                bytes_of(type, patch.scales()));
    return;
  }
  const ScaleMatrix matrix = scale_matrix(view);
  for (std::int64_t index = 0; index < patch.scales(); ++index) {
    all[matrix.index(patch.row, patch.first_scale + index)] = bytes[index];
  }
}

/// Reads a patch's part of an array that is laid out like the scales.
void get_per_scale(const BlockView view, const Patch patch, const void* array, DType type,
                   std::span<float> values) {
  const auto* all = static_cast<const std::byte*>(array);
  const std::int64_t size = bytes_of(type, 1);
  if (view.scale_layout == ScaleLayout::row_major) {
    read_floats(all + first_scale_of(view, patch) * size, type, values);
    return;
  }
  ScaleBytes bytes;
  const ScaleMatrix matrix = scale_matrix(view);
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    std::memcpy(&bytes[index * size],
                all + matrix.index(patch.row, patch.first_scale + index) * size, size);
  }
  read_floats(bytes.data(), type, values);
}

std::span<float> read_piece(const std::byte* row, DType type, const Patch::Piece& piece,
                            PatchBuffer& buffer) {
  const std::span<float> values = buffer.first(piece.elements);
  read_floats(row + bytes_of(type, piece.first_element), type, values);
  return values;
}

void write_piece(std::span<const float> values, const Patch::Piece& piece, DType type,
                 std::byte* row) {
  write_floats(values, type, row + bytes_of(type, piece.first_element));
}

class PatchQuantizer {
 public:
  PatchQuantizer(const BlockQuantize::Problem& problem, const BlockQuantize::Operands& operands,
                 const Patch& patch)
      : problem_(problem), view_(problem.view), operands_(operands), patch_(patch) {}

  void run() {
    const bool measures = !view_.shares_scales();
    const std::span<float> factors = factors_.first(patch_.scales());
    if (measures) {
      compute_divisors(factors);
    } else if (operands_.given.pointer == nullptr) {
      fill_span(factors, operands_.given.value);
    } else {
      get_per_scale(view_, patch_, operands_.given.pointer, DType::f32, factors);
    }

    const bool still_loaded = measures && patch_.pieces() == 1;
    for (std::int64_t index = 0; index < patch_.pieces(); ++index) {
      const Patch::Piece piece = patch_.piece(index);
      const std::span<float> values = still_loaded ? values_.first(piece.elements) : read(piece);
      apply(spread(patch_, piece, factors, spread_), values);
      write_piece(values, piece, view_.quantization.element, operands_.codes.row(patch_.row));
    }
  }

 private:
  std::span<float> read(const Patch::Piece& piece) {
    return read_piece(operands_.values.row(patch_.row), view_.values, piece, values_);
  }

  /// Writes each block's s, and gives s * G.
  void compute_divisors(std::span<float> numbers) {
    fill_span(numbers, 0);
    for (std::int64_t index = 0; index < patch_.pieces(); ++index) {
      const Patch::Piece piece = patch_.piece(index);
      measure_piece(patch_, piece, read(piece), numbers);
    }
    const BlockScaling scaling = {
        .format = view_.quantization,
        .outer = outer_scale(view_.quantization, problem_.scaling, operands_.given),
        .power_of_two = problem_.power_of_two_scales};
    update_each(numbers, [&](Floats largest, std::int64_t) { return scaling.scales(largest); });

    ScaleBytes stored;
    write_floats(numbers, view_.quantization.scale_type, stored.data());
    put_scales(view_, patch_, stored, operands_.scales);
    read_floats(stored.data(), view_.quantization.scale_type, numbers);
    update_each(numbers, [&](Floats scale, std::int64_t) { return scale * splat(scaling.outer); });
  }

  void apply(const float* factors, std::span<float> values) const {
    if (view_.shares_scales() && problem_.scaling == Scaling::multiplier) {
      update_each(values, [=](Floats x, std::int64_t at) { return x * load(factors + at); });
    } else {
      update_each(values,
                  [=](Floats x, std::int64_t at) { return divide_or_zero(x, load(factors + at)); });
    }
  }

  const BlockQuantize::Problem& problem_;
  const BlockView& view_;
  const BlockQuantize::Operands& operands_;
  Patch patch_;
  PatchBuffer values_;
  PatchBuffer factors_;
  PatchBuffer spread_;
};

void dequantize_patch(const BlockView& view, const BlockDequantize::Operands& operands,
                      const Patch& patch) {
  const Quantization& format = view.quantization;
  PatchBuffer scale_buffer;
  const std::span<float> scales = scale_buffer.first(patch.scales());
  if (operands.scales == nullptr) {
    fill_span(scales, 1);
  } else {
    get_per_scale(view, patch, operands.scales, format.scale_type, scales);
  }
  if (format.outer_block) {
    const float outer = operands.outer_scales[format.outer_block->rows == 1 ? patch.row : 0];
    update_each(scales, [=](Floats scale, std::int64_t) { return scale * splat(outer); });
  }

  const bool has_zeros = format.zero_points != ZeroPoints::none;
  PatchBuffer zero_buffer;
  const std::span<float> zeros = zero_buffer.first(patch.scales());
  if (has_zeros) {
    get_per_scale(view, patch, operands.zeros, DType::i32, zeros);
  }

  PatchBuffer value_buffer;
  PatchBuffer spread_buffer;
  for (std::int64_t index = 0; index < patch.pieces(); ++index) {
    const Patch::Piece piece = patch.piece(index);
    const std::span<float> values =
        read_piece(operands.codes.row(patch.row), format.element, piece, value_buffer);
    if (has_zeros) {
      const float* zero = spread(patch, piece, zeros, spread_buffer);
      update_each(values, [=](Floats code, std::int64_t at) { return code - load(zero + at); });
    }
    const float* scale = spread(patch, piece, scales, spread_buffer);
    update_each(values, [=](Floats code, std::int64_t at) { return code * load(scale + at); });
    write_piece(values, piece, view.values, operands.values.row(patch.row));
  }
}

template <class Body>
void for_each_patch(const BlockView& view, int threads, const Body& body) {
  const Patches patches(view);
  const Batches batches(threads, view.outer * patches.per_row(), patches.elements());
  batches.run([&](std::int64_t item, std::int64_t /*slot*/) {
    body(patches.at(item / patches.per_row(), item % patches.per_row()));
  });
}

class PatchQuantize final : public Kernel<BlockQuantize> {
 public:
  [[nodiscard]] std::string_view name() const override { return "patches"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const BlockView& view = problem.view;
    clear_swizzled_scales(view, operands.scales);
    for_each_patch(view, execution.hardware.processors,
                   [&](const Patch& patch) { PatchQuantizer(problem, operands, patch).run(); });
    if (view.quantization.outer_block) {
      *operands.outer_scale = outer_scale(view.quantization, problem.scaling, operands.given);
    }
    if (view.shares_scales()) {
      write_shared_scales(problem, operands);
    }
  }

 private:
  static void write_shared_scales(const Problem& problem, const Operands& operands) {
    auto* scales = static_cast<float*>(operands.scales);
    for (std::int64_t index = 0; index < problem.view.blocks(); ++index) {
      scales[index] = static_encoding(problem.scaling, given_number(operands.given, index)).scale;
    }
  }
};

class PatchDequantize final : public Kernel<BlockDequantize> {
 public:
  [[nodiscard]] std::string_view name() const override { return "patches"; }

  void run(const Problem& view, const Operands& operands,
           const Execution& execution) const override {
    for_each_patch(view, execution.hardware.processors,
                   [&](const Patch& patch) { dequantize_patch(view, operands, patch); });
  }
};

}  // namespace

void clear_swizzled_scales(const BlockView& view, void* scales) {
  if (view.scale_layout != ScaleLayout::row_major) {
    std::memset(scales, 0, scale_matrix(view).size());
  }
}

void quantize_block_row(const BlockQuantize::Problem& problem,
                        const BlockQuantize::Operands& operands, std::int64_t row) {
  const Patches patches(problem.view);
  for (std::int64_t index = 0; index < patches.per_row(); ++index) {
    PatchQuantizer(problem, operands, patches.at(row, index)).run();
  }
}

void dequantize_block_row(const BlockView& view, const BlockDequantize::Operands& operands,
                          std::int64_t row) {
  const Patches patches(view);
  for (std::int64_t index = 0; index < patches.per_row(); ++index) {
    dequantize_patch(view, operands, patches.at(row, index));
  }
}

const Kernel<BlockQuantize>& block_quantize() {
  static const PatchQuantize kernel;
  return kernel;
}

const Kernel<BlockDequantize>& block_dequantize() {
  static const PatchDequantize kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
