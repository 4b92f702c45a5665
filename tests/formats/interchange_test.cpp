#include "narrowgauge/interchange.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/swizzles.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = std::vector<float>;

TEST(ChannelQuantizers, UseTensorRtsDivisorForEachExpert) {
  const Tensor experts = tensor_of(f16, {3, 1, 3}, {16, -16, 5, 0, 0, 0, 0x1p-24F, 0, 0});
  const ChannelQuantized int4 = quantize_per_channel(experts, i4);
  EXPECT_EQ(int4.scales.dtype(), f16);
  EXPECT_TRUE(all_equal(int4.scales, tensor_of(f32, {3, 1}, {2, 1, 0x1p-24F})));
  EXPECT_TRUE(all_equal(int4.codes, tensor_of(f32, {3, 1, 3}, {7, -8, 2, 0, 0, 0, 1, 0, 0})));

  const Tensor k_by_n = tensor_of(f32, {2, 2}, {64, -1, 1.3F, 0.5F});
  const ChannelQuantized int8 = quantize_per_channel(k_by_n.transposed(), i8);
  EXPECT_EQ(values_of(int8.scales), Values({0.5F, 0x1p-7F}));
  EXPECT_EQ(values_of(int8.codes), Values({127, 3, -128, 64}));
}

TEST(ChannelQuantizers, ClampFp8RowsAndFloorTheirScales) {
  const Tensor weight = tensor_of(f32, {2, 3}, {5000, -5000, 0.6F, 0, 0, 0});
  const ChannelQuantized fp8 = quantize_fp8_rowwise(weight, Clamp{.low = -34, .high = 896});
  EXPECT_EQ(values_of(fp8.scales), Values({2, 1.0F / 229376}));
  EXPECT_EQ(values_of(fp8.codes), Values({448, -16, 0.3125F, 0, 0, 0}));
  EXPECT_EQ(values_of(quantize_fp8_rowwise(weight).scales)[0], 5000.0F / 448);

  EXPECT_REFUSED(quantize_fp8_rowwise(weight, Clamp{.low = 1}), "low <= high, got 1 and 0");
  EXPECT_REFUSED(quantize_fp8_rowwise(tensor_of(f32, {1}, {1})), "2 or more axes, got [1]");
  EXPECT_REFUSED(quantize_per_channel(weight, e4m3), "int8 or int4, got float8_e4m3fn");
  const Tensor infinite = tensor_of(f32, {1, 2}, {0, std::numeric_limits<float>::infinity()});
  EXPECT_REFUSED(quantize_per_channel(infinite, i8), "got inf at [0, 1]");
}

TEST(Words, UnpackInEachOrder) {
  const std::array<std::uint32_t, 2> memory = {0x75316420, 0xFEDCBA98};
  const Tensor words = Tensor::view(memory.data(), i32, {2});
  EXPECT_EQ(values_of(unpack_int32(words, WordPacking::awq)),
            Values({0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 9, 13, 10, 14, 11, 15}));
  EXPECT_EQ(values_of(unpack_int32(words, WordPacking::bits4)),
            Values({0, 2, 4, 6, 1, 3, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15}));
  EXPECT_EQ(values_of(unpack_int32(words, WordPacking::bits8)),
            Values({0x20, 0x64, 0x31, 0x75, 0x98, 0xBA, 0xDC, 0xFE}));
  EXPECT_EQ(values_of(to_signed(unpack_int32(words.slice(0, 0, 1), WordPacking::awq), 4, i4)),
            Values({-8, -7, -6, -5, -4, -3, -2, -1}));
}

TEST(Words, PackBackToTheSameBits) {
  Random random(1);
  for (const WordPacking packing : {WordPacking::bits4, WordPacking::bits8, WordPacking::awq}) {
    const Tensor words = random.codes(i32, {2, 1 + random.below(40), 1 + random.below(40)});
    const Tensor packed = pack_int32(unpack_int32(words, packing), packing);
    EXPECT_EQ(packed.shape(), words.shape());
    EXPECT_TRUE(std::ranges::equal(bytes_in(packed), bytes_in(words)));
  }
  EXPECT_REFUSED(pack_int32(tensor_of(u8, {1}, {16}), WordPacking::awq), "below 16, got 16");
  EXPECT_REFUSED(pack_int32(tensor_of(u8, {1}, {1}), WordPacking::awq), "multiple of 8, got [1]");
  EXPECT_REFUSED(unpack_int32(tensor_of(u8, {1}, {1}), WordPacking::awq), "int32, got uint8");
}

TEST(Words, ZeroPointsAbove128DoNotWrap) {
  const Tensor zeros = tensor_of(u8, {3}, {0, 128, 255});
  EXPECT_EQ(values_of(to_signed(zeros, 8)), Values({-128, 0, 127}));
  EXPECT_EQ(values_of(zero_offsets(zeros, tensor_of(f16, {3}, {1, 3, 2}), 8)),
            Values({128, 0, -254}));
  EXPECT_REFUSED(zero_offsets(zeros, tensor_of(f16, {3}, {1, 1, 1000}), 8),
                 "got -inf from the scale 1000");
  EXPECT_REFUSED(zero_offsets(zeros, tensor_of(f16, {1}, {1}), 8), "[3], got float16 [1]");
  EXPECT_REFUSED(to_signed(zeros, 8, i4), "got int4 for 8");
  EXPECT_REFUSED(to_signed(zeros, 3), "4 or 8 bits, got 3");
}

TEST(MixedInput, MatchesAKnownBuffer) {
  Values codes;
  for (int i = 0; i < 64 * 16; ++i) {
    codes.push_back(static_cast<float>((i / 16 + 3 * (i % 16)) % 16 - 8));
  }
  const Tensor bytes = to_mixed_input_layout(tensor_of(i4, {64, 16}, codes), {});
  ASSERT_EQ(bytes.shape(), Shape({64, 8}));
  EXPECT_EQ(values_of(bytes.slice(0, 0, 1)),
            Values({0x80, 0x80, 0x91, 0x91, 0xA2, 0xA2, 0xB3, 0xB3}));
  EXPECT_EQ(values_of(bytes.slice(0, 4, 5).slice(1, 0, 4)), Values({0xB3, 0xB3, 0xC4, 0xC4}));
}

int permuted_row(int i, int activation_bits, int bits) {
  if (bits == 8) {
    return 2 * (i / 4) + i % 2 + 8 * (i / 2 % 2);
  }
  return activation_bits == 16 ? 2 * (i / 8) + i % 2 + 8 * (i / 2 % 4)
                               : 4 * (i / 8) + i % 4 + 16 * (i / 4 % 2);
}

/// CUTLASS's four steps, one element at a time: permute, transpose, reorder in words, bias.
Values mixed_input_bytes(const Tensor& tensor, int activation_bits, bool interleaved) {
  const Values codes = values_of(tensor);
  const int bits = bit_width(tensor.dtype());
  const auto depth = static_cast<int>(tensor.shape()[tensor.shape().size() - 2]);
  const auto width = static_cast<int>(tensor.shape().back());
  const int tile = 128 / bits;
  const int ways = interleaved ? activation_bits / bits : 1;
  const int run = 1024 / activation_bits;
  const int word = 32 / bits;
  Values bytes(codes.size() * bits / 8);
  for (int i = 0; i < std::ssize(codes); ++i) {
    const int expert = i - i % (depth * width);
    const int k = i / width % depth;
    const int n = i % width;
    const int row = k - k % tile + permuted_row(k % tile, activation_bits, bits);
    const int p = n / ways * ways * depth + k / run * ways * run + n % ways * run + k % run;
    const int bit = (expert + p - p % word + p % word / 2 + word / 2 * (p % 2)) * bits;
    const int biased = static_cast<int>(codes[expert + row * width + n]) + (1 << (bits - 1));
    bytes[bit / 8] += static_cast<float>(biased << (bit % 8));
  }
  return bytes;
}

TEST(MixedInput, FollowsItsDefinitionOnEveryArchitectureAndComesBack) {
  Random random(1);
  for (const auto& [element, activation_bits] : {std::pair(i8, 16), {i4, 16}, {i4, 8}}) {
    for (const int architecture : {75, 89, 90, 100, 103, 120}) {
      const MixedInputLayout layout = {element, activation_bits, architecture};
      const std::int64_t k = 128L * (1 + random.below(3));
      const std::int64_t n = 16L * (1 + random.below(3));
      for (const Shape& shape : {Shape{k, n}, Shape{3, k, n}}) {
        SCOPED_TRACE(concat(element, " ", activation_bits, " sm_", architecture, " ", shape));
        const bool interleaved = shape.size() == 3 || architecture < 90 || architecture == 120;
        const Tensor codes = random.codes(element, shape);
        const Tensor bytes = to_mixed_input_layout(codes, layout);
        EXPECT_EQ(values_of(bytes), mixed_input_bytes(codes, activation_bits, interleaved));
        EXPECT_TRUE(all_equal(from_mixed_input_layout(bytes, layout), codes));
      }
    }
  }
}

TEST(MixedInput, RefusesWhatItCannotLayOut) {
  const Tensor codes = Random(1).codes(i4, {32, 16});
  EXPECT_EQ(to_mixed_input_layout(codes, {.architecture = 90}).shape(), Shape({32, 8}));
  EXPECT_REFUSED(to_mixed_input_layout(codes, {}), "multiple of 64 and N of 16, got K = 32");
  EXPECT_REFUSED(to_mixed_input_layout(codes, {.architecture = 70}), "75 or more, got 70");
  EXPECT_REFUSED(to_mixed_input_layout(codes, {.activation_bits = 4}), "got int4 with 4");
  EXPECT_REFUSED(to_mixed_input_layout(codes, {.element = i8}), "must be int8, got int4");
}

static_assert(swizzles::Tiles128x4::index(33, 1, 5) == 21);
static_assert(swizzles::Tiles128x4::index(129, 4, 5) == 1552);

std::int64_t swizzled_position(std::int64_t tile_rows, const Element& at, std::int64_t tiles) {
  const std::int64_t m = at.row;
  const std::int64_t c = at.column;
  return tile_rows == 128
             ? 512 * (m / 128 * tiles + c / 4) + 16 * (m % 32) + 4 * (m % 128 / 32) + c % 4
             : 32 * (m / 8 * tiles + c / 4) + 4 * (m % 8) + c % 4;
}

TEST(Swizzles, PadEachMatrixWithZerosAndComeBack) {
  Random random(1);
  for (const auto& [layout, tile_rows] :
       {std::pair(ScaleLayout::swizzled_128x4, 128), {ScaleLayout::swizzled_8x4, 8}}) {
    for (int trial = 0; trial < 8; ++trial) {
      const std::int64_t rows = trial == 0 ? 0 : random.below(300);
      const std::int64_t columns = 1 + random.below(13);
      const Tensor scales = random.codes(u8, {2, rows, columns});
      const Values plain = values_of(scales);
      const std::int64_t size = round_up(rows, tile_rows) * round_up(columns, 4);
      Values expected(2 * size);
      for (std::int64_t i = 0; i < std::ssize(plain); ++i) {
        const Element at = {.row = i / columns % rows, .column = i % columns};
        expected[i / columns / rows * size +
                 swizzled_position(tile_rows, at, ceil_div(columns, 4))] = plain[i];
      }
      const Tensor swizzled = swizzle_scales(scales, layout);
      EXPECT_TRUE(all_equal(swizzled, tensor_of(u8, {2, size}, expected)));
      EXPECT_TRUE(all_equal(unswizzle_scales(swizzled, layout, scales.shape()), scales));
    }
  }
  EXPECT_REFUSED(swizzle_scales(Tensor::allocate(f32, {1, 1}), ScaleLayout::swizzled_8x4),
                 "one byte each, got float32");
  EXPECT_REFUSED(unswizzle_scales(Tensor::allocate(u8, {32}), ScaleLayout::swizzled_8x4, {9, 4}),
                 "take [64] bytes, got [32]");
}

TEST(RowShuffle, MovesRowsWithinBlocksAndComesBack) {
  const Tensor matrix = Random(1).codes(e2m1, {2, 64, 5});
  const Values plain = values_of(matrix);
  for (const int tile : {256, 64}) {
    const Tensor shuffled = shuffle_rows(matrix, tile);
    Values expected(plain.size());
    for (std::int64_t r = 0; r < 128; ++r) {
      const std::int64_t target = tile == 256 ? 32 * (r / 32) + 8 * (r % 4) + r % 32 / 4
                                              : 16 * (r / 16) + 8 * (r % 2) + r % 16 / 2;
      std::copy_n(&plain[5 * r], 5, &expected[5 * target]);
    }
    EXPECT_EQ(values_of(shuffled), expected);
    EXPECT_TRUE(all_equal(unshuffle_rows(shuffled, tile), matrix));
  }
  EXPECT_REFUSED(shuffle_rows(matrix.slice(1, 0, 48)), "multiple of 32, got the shape [2, 48, 5]");
}

}  // namespace
}  // namespace narrowgauge::test
