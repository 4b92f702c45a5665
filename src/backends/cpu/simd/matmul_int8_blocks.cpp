#include "backends/cpu/simd/streamed_product.h"

// The shortcut of `Math::fast`: float activations are rounded to int8, with a scale for each block,
// and meet the codes in byte products. Decoding is then so cheap that many rows are best served a
// few at a time, by passes over panels that stay in the cache.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

struct Int8Blocks {
  static constexpr std::string_view kName = "cpu.int8_blocks";

  [[nodiscard]] static Refusal refusal(const Matmul::Problem& problem) {
    if (problem.math != Math::fast) {
      return "needs fast math";
    }
    const DType element = problem.weight.element;
    if (problem.has_token_scales() ||
        (element != DType::i4 && element != DType::i8 && element != DType::e2m1)) {
      return "takes only weight-only int4, int8 and e2m1";
    }
    return std::nullopt;
  }

  template <class Body>
  static auto with_product(const Matmul::Problem& problem, const Body& body) {
    switch (problem.weight.element) {
      case DType::i4:
        return body(LimbProduct<Int4Codes, 1>());
      case DType::e2m1:
        return body(LimbProduct<E2m1Codes, 1>());
      default:
        return body(LimbProduct<Int8Codes, 1>());
    }
  }
};

}  // namespace

const Kernel<Matmul>& matmul_int8_blocks() {
  static const StreamedKernel<Int8Blocks> kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
