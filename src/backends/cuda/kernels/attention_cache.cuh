#pragma once

#include "attention_shapes.h"
#include "decoders.cuh"

// The hook by which the attention kernels read each kind of cache; see `CacheFormat` on the host.
// Codes meet the tensor cores as they are, and no scale is ever rounded to 16 bits with them.
namespace narrowgauge::device {

template <class Config>
struct CacheHook {
  using Element = typename Config::Cached;

  static constexpr bool kCoded = sizeof(Element) == 1;
  static constexpr bool kTokenScales = Config::kTokenScales;
  static constexpr bool kStaticScales = kCoded && !kTokenScales;
  static constexpr bool kLatent = Config::kLatent;

  /// What values and their weights are multiplied in. Codes are the cheapest to widen to f16.
  using Weight = Select<kCoded, f16, Element>;

  static constexpr CacheShape shape() {
    return {.head_size = Config::kHeadSize,
            .value_size = Config::kValueSize,
            .coded = kCoded,
            .token_scales = kTokenScales,
            .latent = kLatent};
  }
};

/// Those of a run of keys, in shared memory. They are zero where the tile holds no key.
struct TokenScales {
  const float* keys = nullptr;
  const float* values = nullptr;
};

/// Four i8 or e4m3 codes as two pairs of f16 or bf16, exactly and in their order.
template <class T, class Code>
__device__ inline Vector<u32, 2> widen_codes(u32 codes) {
  Vector<u32, 2> pairs;
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    if constexpr (kSame<Code, i8>) {
      pairs[pair] = Decoder<i8>::pair<T>(__byte_perm(codes, 0, 0x0100 + 0x0202 * pair));
    } else if constexpr (kSame<T, f16>) {
      pairs[pair] = widen_e4m3_pair(codes >> 16 * pair);
    } else {
      // Sign-extended and moved into bf16's fields, a code's bits mean 2^-120 of its value.
      u32 extended;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(0x9180 + 0x2222 * pair));
      pairs[pair] = pair_multiply<T>(extended << 4 & 0x87F087F0, 0x7B807B80);
    }
  }
  return pairs;
}

}  // namespace narrowgauge::device
