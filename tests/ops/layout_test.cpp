#include <algorithm>

#include "core/check.h"
#include "formats/canonical.h"
#include "ops/cases.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

/// Layouts are host code, so none of this needs the device.
class Layouts : public testing::TestWithParam<Device> {
 protected:
  [[nodiscard]] static const WeightLayout& layout() { return backend_of(GetParam().kind).layout; }

  [[nodiscard]] static Tensor pack_over(std::byte background, const QuantizedWeight& weight) {
    Tensor packed = Tensor::allocate(DType::u8, {layout().packed_bytes(spec_of(weight))});
    std::ranges::fill(bytes_in(packed), background);
    layout().pack(weight, bytes_in(packed));
    return packed;
  }

  static void check_round_trip(const QuantizedWeight& weight) {
    const Tensor packed = pack_over(std::byte{0}, weight);
    EXPECT_TRUE(std::ranges::equal(bytes_in(packed), bytes_in(pack_over(std::byte{0xFF}, weight))))
        << "pack left bytes unwritten";
    const QuantizedWeight unpacked = layout().unpack(spec_of(weight), bytes_in(packed));
    EXPECT_TRUE(spec_of(unpacked) == spec_of(weight));
    EXPECT_TRUE(all_equal(unpacked.codes(), weight.codes())) << "codes";
    for (const auto part :
         {&WeightTensors::scales, &WeightTensors::zeros, &WeightTensors::outer_scales}) {
      if (const std::optional<Tensor>& original = weight.tensors().*part) {
        EXPECT_TRUE(all_equal((unpacked.tensors().*part).value(), *original));
      }
    }
  }
};

TEST_P(Layouts, UnpackIsTheInverseOfPack) {
  std::vector<WeightSpec> seen;
  for (const MatmulCase& entry : matmul_cases()) {
    const WeightSpec& spec = entry.problem.weight;
    if (spec.n * spec.k < 1'000'000 && std::ranges::find(seen, spec) == seen.end()) {
      SCOPED_TRACE(entry.name);
      check_round_trip(Random(1).weight(seen.emplace_back(spec)));
    }
  }
}

TEST_P(Layouts, PackReadsSlicesOfALargerWeight) {
  for (const std::string_view name : Scheme::names()) {
    SCOPED_TRACE(name);
    const QuantizedWeight whole =
        canonical(quantize(Random(1).tensor(DType::bf16, {90, 700}), Scheme::named(name))).weight;
    WeightSpec spec = spec_of(whole);
    spec.k = 301;
    // Integer scales suit only the codes of their own group.
    const std::int64_t first = whole.tensors().zeros ? 0 : 2;
    const auto slice = [](const std::optional<Tensor>& tensor, std::int64_t columns) {
      return tensor ? std::optional(tensor->slice(0, 3, 80).slice(1, 0, columns)) : std::nullopt;
    };
    const WeightTensors part = {
        .codes = whole.codes().slice(0, 3, 80).slice(1, first, first + spec.k),
        .scales = slice(whole.scales(), scale_shape(spec)[1]),
        .zeros = slice(whole.tensors().zeros, scale_shape(spec)[1]),
        .outer_scales = slice(whole.tensors().outer_scales, 1)};
    check_round_trip({whole.scheme(), part});
  }
}

TEST_P(Layouts, KeepWeightsAtTheSizeOfTheirFormat) {
  for (const std::string_view name :
       {"w4a16", "w4a8-int8", "w4a8-fp8", "mxfp8", "mxfp4", "nvfp4"}) {
    const Scheme scheme = Scheme::named(name);
    const Quantization& format = scheme.weights.value();
    const WeightSpec spec =
        canonical(WeightSpec{.scheme = scheme, .element = format.element, .n = 4096, .k = 4096});
    const std::int64_t bytes = dense_bytes(format.element, {spec.n, spec.k}) +
                               dense_bytes(format.scale_type, scale_shape(spec));
    EXPECT_LE(layout().packed_bytes(spec), bytes + bytes / 20) << name;
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Layouts);

}  // namespace
}  // namespace narrowgauge::test
