#include "backends/cpu/simd/streamed_product.h"

// The shortcut of `Math::fast`: float activations are rounded to int8, with a scale for each block,
// and meet the codes in byte products. Decoding is then so cheap that many rows are best served a
// few at a time, by passes over panels that stay in the cache.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

class Int8Blocks final : public ProductKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.int8_blocks"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.math != Math::fast) {
      return "needs fast math";
    }
    const DType element = problem.weight.element;
    if (problem.has_token_scales() ||
        (element != DType::i4 && element != DType::i8 && element != DType::e2m1)) {
      return "takes only weight-only int4, int8 and e2m1";
    }
    return refuse_to_stream(problem);
  }

 private:
  [[nodiscard]] const ProductLoop& loop(const Problem& problem) const override {
    switch (problem.weight.element) {
      case DType::i4:
        return streamed_loop<LimbProduct<Int4Codes, 1>, kLimbRows>();
      case DType::e2m1:
        return streamed_loop<LimbProduct<E2m1Codes, 1>, kLimbRows>();
      default:
        return streamed_loop<LimbProduct<Int8Codes, 1>, kLimbRows>();
    }
  }
};

}  // namespace

const Kernel<Matmul>& matmul_int8_blocks() {
  static const Int8Blocks kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
