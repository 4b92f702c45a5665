// QServe (OmniServe), whose config says nothing: W4A8 in the order of its kernel, and W8A8.

#include "checkpoint/readers/producers.h"
#include "checkpoint/readers/qserve_order.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

using qserve::kMiddle;
using qserve::kTile;

Tensor unpack_codes(const Tensor& stored, const WeightPart& part) {
  const std::int64_t k = 2 * columns_of(stored);
  const Interval inputs = part.inputs.widened(2, k);
  const Tensor codes = Tensor::allocate(DType::i4, {part.outputs.count, inputs.count});
  const Matrix target = as_matrix(codes, "codes");
  parallel_for({.items = rows_of(codes), .item_cost = inputs.count}, [&](std::int64_t index) {
    const std::int64_t n = part.outputs.first + index;
    const auto* bytes =
        static_cast<const std::uint8_t*>(stored.data()) + qserve::channel_offset(n, k);
    const int shift = qserve::nibble_shift(n);
    auto* row = target.row<std::uint8_t>(index);
    for (std::int64_t input = 0; input < inputs.count; input += 2) {
      const std::uint8_t* pair = bytes + qserve::input_offset(inputs.first + input);
      row[input / 2] = (((pair[0] >> shift) & 0xF) | ((pair[1] >> shift) & 0xF) << 4) ^ 0x88;
    }
  });
  return part_of(codes, part.within({part.outputs, inputs}));
}

/// u8 `[N, groups]` from a second-level table `[groups, N]`, whose channels are shuffled.
Tensor in_channel_order(const StoredTensor& stored, const Shape& blocks) {
  Indices columns(blocks[0]);
  for (std::int64_t n = 0; n < blocks[0]; ++n) {
    columns[n] = qserve::table_column(n);
  }
  const Tensor table = reshaped(stored.load(), {blocks[1], blocks[0]}, DType::u8);
  return take_rows(table.transposed(), columns);
}

/// The file holds -zero x scale, as a byte that wraps around.
Tensor group_zeros(const StoredTensor& products, const StoredTensor& scales, const Shape& blocks) {
  const Tensor steps = in_channel_order(scales, blocks);
  const Tensor zeros = in_channel_order(products, blocks);
  const auto* step = static_cast<const std::uint8_t*>(steps.data());
  for (auto& byte : std::span(static_cast<std::uint8_t*>(zeros.data()), zeros.elements())) {
    int zero = 0;
    while (zero < 2 * kMiddle && (zero * *step + byte) % 256 != 0) {
      ++zero;
    }
    if (zero == 2 * kMiddle) {
      throw CheckpointError(concat(locate(products), " holds the byte ", int{byte},
                                   ", which is no zero of 0 to 15 under the scale ", int{*step}));
    }
    byte = static_cast<std::uint8_t>(zero - kMiddle);
    ++step;
  }
  return reshaped(zeros, blocks, DType::i8);
}

Tensor per_channel(const StoredTensor& stored, std::int64_t n) {
  return convert(load_finite(stored, {1, n}), DType::f32);
}

/// value = unsigned code x scale - product. In fp32 the offset for signed codes is exact.
void read_channel_scales(ModuleReading& module) {
  const std::int64_t n = module.n();
  const StoredTensor& scales = module.take(".s1_scales", kFloatTypes, {n});
  const StoredTensor& products = module.take(".s1_szeros", kFloatTypes, {n});
  module.note_channels(scales);
  module.note_channels(products);
  module.set_scales([&scales, n] { return per_channel(scales, n).transposed(); });
  const auto offsets = [&scales, &products, n] {
    const std::vector<float> steps = load_row(per_channel(scales, n), 0);
    const Tensor result = per_channel(products, n);
    auto* values = static_cast<float*>(result.data());
    for (std::int64_t channel = 0; channel < n; ++channel) {
      values[channel] = kMiddle * steps[channel] - values[channel];
    }
    return result.transposed();
  };
  module.set_zeros(offsets, ZeroPoints::offset);
}

void read_group_scales(ModuleReading& module) {
  const Shape blocks = module.blocks();
  const auto table = [&](std::string_view suffix) {
    return &module.take(suffix, {DType::i8, DType::u8}, {blocks[1], blocks[0]});
  };
  const StoredTensor* scales = table(".s2_scales");
  const StoredTensor* products = table(".s2_zeros");
  module.note_channels(*scales, TableOrder::groups_first);
  module.note_channels(*products, TableOrder::groups_first);
  module.set_scales([=] { return in_channel_order(*scales, blocks); });
  module.set_zeros([=] { return group_zeros(*products, *scales, blocks); });
  module.take_outer_scales(".s1_scales");
}

/// Only the number of second-level scales tells the group size.
Quantization grouped_format(const StoredTensor& scales, std::int64_t k) {
  const std::int64_t groups = scales.shape.size() == 2 ? scales.shape[0] : 0;
  require<CheckpointError>(groups > 0 && k % groups == 0, locate(scales),
                           " must be [groups, N], with groups that divide ", k,
                           " inputs, but has shape ", scales.shape);
  Quantization format = Scheme::named("w4a8-int8").weights.value();
  format.block.columns = k / groups;
  return format;
}

void read_w4a8(ModuleReading& module) {
  const StoredTensor& bytes = module.take_any(".qweight", {DType::i8, DType::u8});
  const Shape extents = {bytes.shape[0], 2 * bytes.shape[1]};
  require<CheckpointError>(extents[0] % kTile == 0 && extents[1] % kTile == 0, locate(bytes),
                           " must hold multiples of ", kTile,
                           " channels and inputs, but has shape ", bytes.shape);
  if (module.has(".s2_scales") || module.has(".s2_zeros")) {
    module.set_codes(bytes, extents, grouped_format(module.peek(".s2_scales"), extents[1]),
                     unpack_codes);
    read_group_scales(module);
  } else {
    module.set_codes(bytes, extents, {.element = DType::i4}, unpack_codes);
    read_channel_scales(module);
  }
}

class QServeReader final : public Reader {
 public:
  [[nodiscard]] QuantizationSummary summary() const override { return {.method = "qserve"}; }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {".s1_scales", ".s1_szeros", ".s2_scales", ".dequant_scale"};
  }

  [[nodiscard]] bool covers(const std::string& /*module*/) const override { return false; }

  void read(ModuleReading& module) const override {
    if (module.has(".dequant_scale") || module.has(".weight")) {
      module.take_plain_codes(".weight", {.element = DType::i8});
      module.take_scales(".dequant_scale");
    } else {
      read_w4a8(module);
    }
    module.set_activations(kInt8PerToken);
  }
};

}  // namespace

std::unique_ptr<const Reader> qserve_reader() {
  return std::make_unique<QServeReader>();
}

}  // namespace narrowgauge
