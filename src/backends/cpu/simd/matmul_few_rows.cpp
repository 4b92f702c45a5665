#include "backends/cpu/simd/streamed_product.h"

// With few rows the product is bound by memory, and the weight is streamed through once.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

struct FewRows {
  static constexpr std::string_view kName = "cpu.few_rows";

  [[nodiscard]] static Refusal refusal(const Matmul::Problem& problem) {
    if (problem.rows.count > kStreamedRows) {
      return "takes at most 4 rows";
    }
    return std::nullopt;
  }

  /// Expanding each 4-bit weight would be slower than reading it, so those meet limbs.
  template <class Body>
  static auto with_product(const Matmul::Problem& problem, const Body& body) {
    return with_decoder(problem, [&]<class Decoder>(std::type_identity<Decoder>) {
      if constexpr (std::is_same_v<Decoder, WeightOnlyDecoder<Int4Codes>>) {
        return body(LimbProduct<Int4Codes, kExactLimbs>());
      } else if constexpr (std::is_same_v<Decoder, WeightOnlyDecoder<E2m1Codes>>) {
        return is_scaled_e2m1(problem, E2m1Codes::kColumns)
                   ? body(LimbProduct<E2m1Codes, 1>())
                   : body(LimbProduct<E2m1Codes, kExactLimbs>());
      } else if constexpr (std::is_same_v<Decoder, TwoLevelDecoder>) {
        return body(LimbProduct<Int4Codes, 1, std::int32_t>());
      } else {
        return body(TileProduct<Decoder>());
      }
    });
  }
};

}  // namespace

const Kernel<Matmul>& matmul_few_rows() {
  static const StreamedKernel<FewRows> kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
