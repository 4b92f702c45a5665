// The weight layout of CUTLASS's mixed-input kernels: each channel's codes lie together, unsigned
// and in the order in which threads take them, and channels may be interleaved in short runs.

#include <string_view>
#include <utility>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "narrowgauge/interchange.h"

namespace narrowgauge {
namespace {

/// The layout of codes of one shape, `[K, N]` or `[E, K, N]`.
class Arrangement {
 public:
  Arrangement(const Shape& shape, const MixedInputLayout& layout, std::string_view operation)
      : bits_(bit_width(layout.element)), activation_bits_(layout.activation_bits) {
    const bool is_known = layout.element == DType::i4
                              ? activation_bits_ == 8 || activation_bits_ == 16
                              : layout.element == DType::i8 && activation_bits_ == 16;
    require(is_known, operation, ": needs int8 or int4 with 16-bit activations, or int4 with 8-bit",
            " ones; got ", layout.element, " with ", activation_bits_);
    require(layout.architecture >= 75, operation, ": the architecture must be 75 or more, got ",
            layout.architecture);
    require(shape.size() == 2 || shape.size() == 3, operation,
            ": the codes must be [K, N] or [E, K, N], got ", shape);

    const bool stacks_experts = shape.size() == 3;
    interleaved_ = stacks_experts || layout.architecture < 90 || layout.architecture >= 120;
    k_ = shape[shape.size() - 2];
    const std::int64_t k_unit = interleaved_ ? run_length() : 128 / bits_;
    const std::int64_t n_unit = 64 / bits_;
    require(k_ % k_unit == 0 && shape.back() % n_unit == 0, operation, ": K must be a multiple of ",
            k_unit, " and N of ", n_unit, ", got K = ", k_, " and N = ", shape.back());
  }

  /// The input at each position of a channel.
  [[nodiscard]] Indices input_order() const {
    const std::int64_t tile = 128 / bits_;
    const std::int64_t word = 32 / bits_;
    const std::int64_t fragment = 32 / activation_bits_;
    Indices order(k_);
    for (std::int64_t k = 0; k < k_; ++k) {
      // Each of four threads finds all its fragments of a tile in one word...
      const std::int64_t thread = k % tile / word;
      const std::int64_t slot = k % word;
      const std::int64_t input = (slot / fragment * 4 + thread) * fragment + slot % fragment;
      // ...with the even codes in its lower half and the odd ones in its upper.
      order[k - slot + slot / 2 + slot % 2 * (word / 2)] = k - k % tile + input;
    }
    return order;
  }

  /// The codes that stay together when channels are interleaved.
  [[nodiscard]] std::int64_t run_length() const { return 1024 / activation_bits_; }

  /// Interleaves the runs of dense channels, or undoes that.
  [[nodiscard]] Tensor moved_runs(const Tensor& channels, bool inverse) const {
    if (!interleaved_) {
      return channels;
    }
    const std::int64_t ways = activation_bits_ / bits_;
    const std::int64_t channel_runs = k_ / run_length();
    const std::int64_t runs = channels.elements() / run_length();
    Indices sources(runs);
    for (std::int64_t run = 0; run < runs; ++run) {
      const std::int64_t within = run % (ways * channel_runs);
      sources[run] = run - within + within % ways * channel_runs + within / ways;
    }
    const Tensor moved = take_rows(reshaped(channels, {runs, run_length()}),
                                   inverse ? inverse_of(sources, runs) : sources);
    return reshaped(moved, channels.shape());
  }

  /// Adds or takes away 2^(bits - 1), which are the same thing.
  void flip_top_bits(const Tensor& dense) const {
    const auto mask = static_cast<std::byte>(bits_ == 4 ? 0x88 : 0x80);
    for (std::byte& codes : bytes_in(dense)) {
      codes ^= mask;
    }
  }

 private:
  int bits_;
  int activation_bits_;
  std::int64_t k_ = 0;
  bool interleaved_ = false;
};

}  // namespace

Tensor to_mixed_input_layout(const Tensor& codes, const MixedInputLayout& layout) {
  constexpr std::string_view kName = "to_mixed_input_layout";
  require_host_axes(codes, 2, kName);
  require(codes.dtype() == layout.element, kName, ": the codes must be ", layout.element, ", got ",
          codes.dtype());
  const Arrangement arrangement(codes.shape(), layout, kName);
  const Tensor channels = take_columns(codes.transposed(), arrangement.input_order());
  arrangement.flip_top_bits(channels);

  Shape shape = codes.shape();
  shape.back() = bytes_of(layout.element, shape.back());
  return reshaped(arrangement.moved_runs(channels, /*inverse=*/false), shape, DType::u8);
}

Tensor from_mixed_input_layout(const Tensor& bytes, const MixedInputLayout& layout) {
  constexpr std::string_view kName = "from_mixed_input_layout";
  require_host_axes(bytes, 2, kName);
  require(bytes.dtype() == DType::u8 || bytes.dtype() == DType::i8, kName,
          ": the bytes must be uint8 or int8, got ", bytes.dtype());
  Shape shape = bytes.shape();
  shape.back() = shape.back() * 8 / bit_width(layout.element);
  const Arrangement arrangement(shape, layout, kName);

  std::swap(shape[shape.size() - 2], shape.back());
  const Tensor stored = reshaped(convert(bytes, bytes.dtype()), shape, layout.element);
  arrangement.flip_top_bits(stored);
  const Tensor channels = take_columns(arrangement.moved_runs(stored, /*inverse=*/true),
                                       inverse_of(arrangement.input_order(), shape.back()));
  return convert(channels.transposed(), layout.element);
}

}  // namespace narrowgauge
