#include "layers/expert_unpacker.h"

#include "core/check.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

/// In its canonical form.
QuantizedWeight unpack_expert(const ExpertProjection& product, std::int64_t expert) {
  const bool is_one_stack = product.stacks().size() == 1;
  const PackedWeights& weights = product.stacks().at(is_one_stack ? 0 : expert).weights();
  const std::int64_t place = is_one_stack ? expert : 0;
  const Tensor packed = weights.packed.slice(0, place, place + 1);
  const Device device = packed.device();
  const Tensor on_host = device.is_host() ? packed : transfer(packed, Device::cpu());

  const WeightLayout& layout = backend_of(device.kind).layout;
  return layout.unpack(weights.spec, bytes_in(on_host).first(layout.packed_bytes(weights.spec)));
}

QuantizedWeight every_other_row(const QuantizedWeight& weight, std::int64_t first) {
  Indices rows;
  for (std::int64_t row = first; row < weight.out_features(); row += 2) {
    rows.push_back(row);
  }
  return with_rows(weight, rows);
}

}  // namespace

ExpertUnpacker::ExpertUnpacker(const MoeExperts& given) {
  for (const std::vector<QuantizedWeight>* weights : {&given.gate, &given.up, &given.down}) {
    std::vector<WeightRemainder>& remainders = remainders_.emplace_back();
    for (const QuantizedWeight& weight : *weights) {
      remainders.push_back(canonical(weight).remainder);
    }
  }
}

QuantizedWeight ExpertUnpacker::unpack(const Experts& packed, Product product,
                                       std::int64_t expert) const {
  const std::vector<WeightRemainder>& remainders = remainders_[static_cast<std::size_t>(product)];
  require(0 <= expert && expert < std::ssize(remainders), "Moe: this product has ",
          remainders.size(), " weights, got expert ", expert);
  const WeightRemainder& remainder = remainders[expert];
  if (product == Product::down) {
    return restore(unpack_expert(packed.down(), expert), remainder);
  }
  const bool is_gate = product == Product::gate;
  if (const std::optional<ExpertProjection>& gate = packed.gate()) {
    return restore(unpack_expert(is_gate ? *gate : packed.up(), expert), remainder);
  }
  const QuantizedWeight first = unpack_expert(packed.up(), expert);
  return restore(packed.gated() ? every_other_row(first, is_gate ? 0 : 1) : first, remainder);
}

}  // namespace narrowgauge
