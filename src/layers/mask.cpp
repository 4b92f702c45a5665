#include "layers/mask.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/limits.h"
#include "layers/flag_bits.h"
#include "layers/size_checks.h"
#include "narrowgauge/attention_tables.h"

namespace narrowgauge {
namespace {

void check(const BlockSparsity& sparsity) {
  require(sparsity.block_tokens > 0 && sparsity.block_tokens % 16 == 0,
          "attention: a sparse block's tokens must be a positive multiple of 16, got ",
          sparsity.block_tokens);
  require(sparsity.local_blocks >= 1 && sparsity.stride >= 1,
          "attention: the local blocks and the stride must be at least 1, got ",
          sparsity.local_blocks, " and ", sparsity.stride);
  require(sparsity.head_step >= 0 && sparsity.head_step <= sparsity.stride,
          "attention: the head step must be from 0 to the stride, ", sparsity.stride, ", got ",
          sparsity.head_step);
}

/// Of the keys that the token with this index may see.
std::int64_t end_of_run(const Mask& mask, const MaskSubject& subject, std::int64_t index) {
  switch (mask.extent) {
    case MaskExtent::causal:
      return index + 1;
    case MaskExtent::prefix:
      return std::max(index + 1, subject.prefix_length);
    default:
      return INT64_MAX;
  }
}

bool lets_through(const BlockSparsity& sparsity, std::int64_t head, std::int64_t index,
                  std::int64_t key) {
  const std::int64_t block = key / sparsity.block_tokens;
  return index / sparsity.block_tokens - block < sparsity.local_blocks ||
         (block + head * sparsity.head_step + 1) % sparsity.stride == 0;
}

bool sees(const Mask& mask, const MaskSubject& subject, std::int64_t index, std::int64_t key) {
  return key < end_of_run(mask, subject, index) &&
         (key < mask.sink_tokens || key >= mask.first_key(index)) &&
         (!mask.sparsity || lets_through(*mask.sparsity, subject.head, index, key));
}

}  // namespace

Mask mask_of(const MaskOptions& options) {
  require(options.extent != MaskExtent::cross || (!options.window && !options.sparsity),
          "attention: the tokens of cross attention have no place among its keys, so it takes no "
          "window or sparsity");
  Mask mask = {.extent = options.extent, .sparsity = options.sparsity};
  if (options.window) {
    check_window("attention", *options.window);
    mask.window = options.window->keys;
    mask.sink_tokens = options.window->sink_tokens;
  }
  if (options.sparsity) {
    check(*options.sparsity);
  }
  return mask;
}

Tensor build_mask(const MaskOptions& mask, const MaskSubject& subject) {
  const Mask rule = mask_of(mask);
  const Shape counts = {subject.tokens, subject.cached, subject.prefix_length, subject.head};
  require(std::ranges::min(counts) >= 0 && std::ranges::max(counts) <= kMaxExtent,
          "build_mask: tokens, cached, prefix_length and head must be from 0 to 2^30, got ",
          counts);

  const std::int64_t keys =
      subject.cached + (rule.extent == MaskExtent::cross ? 0 : subject.tokens);
  Tensor table = Tensor::allocate(DType::u8, {subject.tokens, keys});
  const Matrix rows = as_matrix(table, "build_mask");
  for (std::int64_t token = 0; token < subject.tokens; ++token) {
    for (std::int64_t key = 0; key < keys; ++key) {
      rows.row<std::uint8_t>(token)[key] = sees(rule, subject, subject.cached + token, key) ? 1 : 0;
    }
  }
  return table;
}

Tensor pack_mask(const Tensor& mask) {
  require(mask.dtype() == DType::u8 && mask.shape().size() == 2 && mask.device().is_host(),
          "pack_mask: the mask must be uint8 [tokens, keys] on the host, got ", mask.dtype(), " ",
          mask.shape(), " on ", mask.device());
  const Matrix flags = as_matrix(mask, "pack_mask: the mask");
  const std::int64_t keys = columns_of(mask);
  Tensor packed = Tensor::allocate(DType::i32, {rows_of(mask), ceil_div(keys, 32)});
  std::ranges::fill(bytes_in(packed), std::byte{0});
  const Matrix words = as_matrix(packed, "pack_mask");
  for (std::int64_t token = 0; token < rows_of(mask); ++token) {
    set_bits(std::span(words.row<std::uint32_t>(token), columns_of(packed)),
             std::span(flags.row<std::uint8_t>(token), keys));
  }
  return packed;
}

}  // namespace narrowgauge
