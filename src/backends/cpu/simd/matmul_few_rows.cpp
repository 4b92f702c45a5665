#include "backends/cpu/simd/streamed_product.h"

// With few rows the product is bound by memory, and the weight is streamed through once.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// Up to here, decoding a panel in registers twice costs less than decoding it into the cache.
constexpr std::int64_t kExpertRows = 8;

class FewRows final : public ProductKernel {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.few_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    const Rows& rows = problem.rows;
    if (rows.experts == 0 && rows.count > kStreamedRows) {
      return "takes at most 4 rows";
    }
    if (rows.experts != 0 && rows.count > rows.experts * kExpertRows) {
      return "takes at most 8 rows for an expert, on average";
    }
    return refuse_to_stream(problem);
  }

 private:
  /// Expanding each 4-bit weight would be slower than reading it, so those meet limbs.
  [[nodiscard]] const ProductLoop& loop(const Problem& problem) const override {
    return *with_decoder(problem, [&]<class Decoder>(std::type_identity<Decoder>) {
      if constexpr (std::is_same_v<Decoder, WeightOnlyDecoder<Int4Codes>>) {
        return &streamed_loop<LimbProduct<Int4Codes, kExactLimbs>>();
      } else if constexpr (std::is_same_v<Decoder, WeightOnlyDecoder<E2m1Codes>>) {
        return is_scaled_e2m1(problem, E2m1Codes::kColumns)
                   ? &streamed_loop<LimbProduct<E2m1Codes, 1>>()
                   : &streamed_loop<LimbProduct<E2m1Codes, kExactLimbs>>();
      } else if constexpr (std::is_same_v<Decoder, TwoLevelDecoder>) {
        return &streamed_loop<LimbProduct<Int4Codes, 1, std::int32_t>>();
      } else if constexpr (std::is_same_v<Decoder, FloatDecoder<DType::e4m3>> &&
                           HWY_TARGET == HWY_AVX2) {
        return &streamed_loop<WidenedE4m3Product>();
      } else {
        return &streamed_loop<TileProduct<Decoder>>();
      }
    });
  }
};

}  // namespace

const Kernel<Matmul>& matmul_few_rows() {
  static const FewRows kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
