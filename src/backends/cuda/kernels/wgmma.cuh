#pragma once

#include "mma.cuh"

// Hopper's asynchronous product, by a group of four warps:
//   sums[64 x kTokens] (+)= a[64 x 32 bytes] * b[kTokens x 32 bytes]ᵀ
// Warp w holds rows 16w to 16w + 15. Its `a` fragment, and each four of its sums, are as in `mma`.
namespace narrowgauge::device {

/// An operand in shared memory: 128-byte lines with the 128-byte swizzle, aligned to 1024 bytes.
struct SharedOperand {
  /// In units of 16 bytes.
  u32 start;

  /// The high bits of a shared address, which name the block in its cluster, are dropped.
  static __device__ SharedOperand at(const u8* lines) {
    return {(shared_address(lines) & 0x3FFFF) >> 4};
  }

  __device__ SharedOperand advanced(u32 bytes) const { return {start + (bytes >> 4)}; }

  /// For an operand whose lines run along its width: the bytes from one column of lines to the
  /// next.
  __device__ SharedOperand across(u32 bytes) const { return {start | bytes >> 4 << 16}; }

  __device__ u64 descriptor() const {
    constexpr u32 kEightLinesApart = 1024 >> 4;
    constexpr u32 kSwizzle128 = 1 << 30;
    u64 joined;
    asm("mov.b64 %0, {%1, %2};" : "=l"(joined) : "r"(start), "n"(kSwizzle128 | kEightLinesApart));
    return joined;
  }
};

/// Orders this thread's writes to shared memory before the products that follow a barrier.
__device__ inline void show_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders earlier register writes before the products that follow.
__device__ inline void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed batches are still running.
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of `sums` across this point, such as ahead of a wait.
template <class T, int kCount>
__device__ inline void pin(T (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kSame<T, f32>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

/// `multiply<T>(sums, a, b, accumulate)`, with `a` in registers or in shared memory.
/// `add_untransposed<T>(sums, a, b)` takes a 16-bit `b[16 x kTokens]` instead.
template <int kTokens>
struct Wgmma;

// Inline PTX must list every register, so each width is spelled out by the preprocessor.
// clang-format off
#define NG_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NG_NAMES_32 NG_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NG_NAMES_48 NG_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NG_NAMES_64 NG_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NG_NAMES_80 NG_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NG_NAMES_96 NG_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NG_NAMES_112 NG_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NG_NAMES_128 NG_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NG_NAMES_144 NG_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NG_NAMES_160 NG_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NG_NAMES_176 NG_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NG_NAMES_192 NG_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NG_NAMES_208 NG_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NG_NAMES_224 NG_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NG_NAMES_240 NG_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NG_NAMES_256 NG_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define NG_EIGHT(c, i) \
  c(sums[(i)]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3]), \
  c(sums[(i) + 4]), c(sums[(i) + 5]), c(sums[(i) + 6]), c(sums[(i) + 7])
#define NG_SUMS_16(c) NG_EIGHT(c, 0)
#define NG_SUMS_32(c) NG_SUMS_16(c), NG_EIGHT(c, 8)
#define NG_SUMS_48(c) NG_SUMS_32(c), NG_EIGHT(c, 16)
#define NG_SUMS_64(c) NG_SUMS_48(c), NG_EIGHT(c, 24)
#define NG_SUMS_80(c) NG_SUMS_64(c), NG_EIGHT(c, 32)
#define NG_SUMS_96(c) NG_SUMS_80(c), NG_EIGHT(c, 40)
#define NG_SUMS_112(c) NG_SUMS_96(c), NG_EIGHT(c, 48)
#define NG_SUMS_128(c) NG_SUMS_112(c), NG_EIGHT(c, 56)
#define NG_SUMS_144(c) NG_SUMS_128(c), NG_EIGHT(c, 64)
#define NG_SUMS_160(c) NG_SUMS_144(c), NG_EIGHT(c, 72)
#define NG_SUMS_176(c) NG_SUMS_160(c), NG_EIGHT(c, 80)
#define NG_SUMS_192(c) NG_SUMS_176(c), NG_EIGHT(c, 88)
#define NG_SUMS_208(c) NG_SUMS_192(c), NG_EIGHT(c, 96)
#define NG_SUMS_224(c) NG_SUMS_208(c), NG_EIGHT(c, 104)
#define NG_SUMS_240(c) NG_SUMS_224(c), NG_EIGHT(c, 112)
#define NG_SUMS_256(c) NG_SUMS_240(c), NG_EIGHT(c, 120)

#define NG_ISSUE(n, types, constraint, flag, operands, ...)                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;"                                     \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" NG_NAMES_##n "}, " operands "; }" \
               : NG_SUMS_##n(constraint) : "r"(i32{accumulate}), "l"(b.descriptor()), __VA_ARGS__)

/// `a_text` is the text of the A operand; `transposes` the trailing flags of a 16-bit product.
#define NG_ISSUE_FOR_TYPE(n, flag, a_text, b_text, transposes, ...)                                         \
  if constexpr (kSame<T, f16>) {                                                                  \
    NG_ISSUE(n, "k16.f32.f16.f16", "+f", flag, a_text "," b_text ", p, 1, 1," transposes, __VA_ARGS__);     \
  } else if constexpr (kSame<T, bf16>) {                                                          \
    NG_ISSUE(n, "k16.f32.bf16.bf16", "+f", flag, a_text "," b_text ", p, 1, 1," transposes, __VA_ARGS__);   \
  } else if constexpr (kSame<T, e4m3>) {                                                          \
    NG_ISSUE(n, "k32.f32.e4m3.e4m3", "+f", flag, a_text "," b_text ", p, 1, 1", __VA_ARGS__);               \
  } else {                                                                                        \
    NG_ISSUE(n, "k32.s32.s8.s8", "+r", flag, a_text "," b_text ", p", __VA_ARGS__);                         \
  }

#define NG_WGMMA(n, flag, b_name, a0, a1, a2, a3)                                                 \
  template <>                                                                                     \
  struct Wgmma<n> {                                                                               \
    template <class T>                                                                            \
    static __device__ void multiply(Accumulator<T> (&sums)[(n) / 2], const Words& a,              \
                                    SharedOperand b, bool accumulate) {                           \
      NG_ISSUE_FOR_TYPE(n, flag, "{" a0 "," a1 "," a2 "," a3 "}", b_name, "0",                    \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                               \
    }                                                                                             \
    template <class T>                                                                            \
    static __device__ void multiply(Accumulator<T> (&sums)[(n) / 2], SharedOperand a,             \
                                    SharedOperand b, bool accumulate) {                           \
      NG_ISSUE_FOR_TYPE(n, flag, a0, b_name, "0, 0", "l"(a.descriptor()))                         \
    }                                                                                             \
    template <class T>                                                                            \
    static __device__ void add_untransposed(Accumulator<T> (&sums)[(n) / 2], const Words& a,      \
                                            SharedOperand b, bool accumulate = true) {            \
      NG_ISSUE_FOR_TYPE(n, flag, "{" a0 "," a1 "," a2 "," a3 "}", b_name, "1",                    \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                               \
    }                                                                                             \
  };

NG_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13")
NG_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21")
NG_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29")
NG_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37")
NG_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45")
NG_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53")
NG_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61")
NG_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69")
NG_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77")
NG_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93")
NG_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101")
NG_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109")
NG_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117")
NG_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133")
// clang-format on

}  // namespace narrowgauge::device
