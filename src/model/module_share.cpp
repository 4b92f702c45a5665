#include "model/module_share.h"

#include <algorithm>
#include <tuple>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/scale_choice.h"
#include "layers/host_exchange.h"
#include "layers/parameters.h"
#include "narrowgauge/weight_preparation.h"

namespace narrowgauge {
namespace {

Tensor floats_of(const StoredWeight& weight, const QuantizedWeight& rows) {
  return rows.scheme().weights ? weight.plain_values(rows) : rows.codes();
}

/// Each one becomes the widest that any rank has in its place.
void widen_among(Collectives& ranks, std::vector<Reach>& reaches, Device device) {
  const std::int64_t count = std::ssize(reaches);
  static_assert(sizeof(Reach) == 2 * sizeof(float));
  const Tensor gathered =
      gather_on_host(ranks, Tensor::view(reaches.data(), DType::f32, {count, 2}), device);
  const std::span<const float> sides = floats_in(gathered);
  for (std::int64_t index = 0; index < ranks.ranks() * count; ++index) {
    reaches[index % count].include({sides[2 * index], sides[2 * index + 1]});
  }
}

/// Quantizes a share. It reads the whole blocks that the share touches. Where a scale spans a whole
/// axis that is split, two more rows or columns stand in for the rest of it, with its extremes.
class ShareQuantizer {
 public:
  ShareQuantizer(const StoredWeight& module, const ModuleShare& share, const ModuleTarget& target)
      : module_(module),
        share_(share),
        target_(target),
        format_(target.spec.scheme.weights.value()) {}

  [[nodiscard]] std::vector<QuantizedWeight> pieces() const {
    std::vector<Tensor> values;
    values.reserve(share_.outputs.size());
    for (const Interval& outputs : share_.outputs) {
      values.push_back(floats_of(module_, module_.read_part(surroundings(outputs))));
    }
    if (spans_ranks()) {
      add_extremes(values);
    }
    std::vector<QuantizedWeight> pieces;
    for (std::size_t index = 0; index < values.size(); ++index) {
      const WeightPart piece = {share_.outputs[index], share_.inputs};
      const QuantizedWeight weight =
          blaming(module_, [&] { return quantize(values[index], target_.spec.scheme); });
      pieces.push_back(part_of(weight, piece.within(surroundings(piece.outputs))));
    }
    return pieces;
  }

 private:
  [[nodiscard]] bool spans_ranks() const {
    return share_.splits_inputs ? format_.outer_block || format_.block.columns == Block::kWhole
                                : format_.outer_block == kPerTensor || format_.block == kPerTensor;
  }

  [[nodiscard]] std::int64_t row_step() const {
    return format_.block == kPerTensor ? 1 : format_.block.rows;
  }

  [[nodiscard]] std::int64_t column_step() const {
    return format_.block.columns == Block::kWhole ? 1 : format_.block.columns;
  }

  [[nodiscard]] WeightPart surroundings(const Interval& outputs) const {
    return {outputs.widened(row_step(), module_.spec.n),
            share_.inputs.widened(column_step(), module_.spec.k)};
  }

  [[nodiscard]] std::vector<Reach> reaches_of_rows(const Tensor& values) const {
    std::vector<Reach> reaches(rows_of(values));
    blaming(module_, [&] {
      parallel_for(
          {.items = rows_of(values), .item_cost = columns_of(values)},
          [&](std::int64_t row) { reaches[row] = checked_reach(load_row(values, row), row, 0); });
    });
    return reaches;
  }

  void add_extremes(std::vector<Tensor>& pieces) const {
    if (share_.splits_inputs) {
      std::vector<Reach> reaches = reaches_of_rows(pieces.front());
      widen_among(*share_.ranks, reaches, target_.device);
      pieces.front() = with_columns_of(reaches, pieces.front());
      return;
    }
    std::vector<Reach> whole(1);
    for (const Tensor& piece : pieces) {
      for (const Reach& row : reaches_of_rows(piece)) {
        whole.front().include(row);
      }
    }
    widen_among(*share_.ranks, whole, target_.device);
    for (Tensor& piece : pieces) {
      piece = with_rows_of(whole.front(), piece);
    }
  }

  // Both start a block of their own, unless blocks span the axis. Zeros change no reach.
  [[nodiscard]] Tensor with_columns_of(const std::vector<Reach>& reaches,
                                       const Tensor& values) const {
    const std::int64_t column = round_up(columns_of(values), column_step());
    Tensor wider = pad(values, {rows_of(values), column + 2});
    const Matrix rows = as_matrix(wider, "weight");
    for (std::int64_t row = 0; row < rows_of(values); ++row) {
      store_number(rows.row(row), values.dtype(), column, reaches[row].positive);
      store_number(rows.row(row), values.dtype(), column + 1, -reaches[row].negative);
    }
    return wider;
  }

  [[nodiscard]] Tensor with_rows_of(const Reach& reach, const Tensor& values) const {
    if (row_step() == Block::kWhole) {
      return values;  // All rows have been read.
    }
    const std::int64_t row = round_up(rows_of(values), row_step());
    Tensor longer = pad(values, {row + 2, columns_of(values)});
    const Matrix rows = as_matrix(longer, "weight");
    store_number(rows.row(row), values.dtype(), 0, reach.positive);
    store_number(rows.row(row + 1), values.dtype(), 0, -reach.negative);
    return longer;
  }

  const StoredWeight& module_;
  const ModuleShare& share_;
  const ModuleTarget& target_;
  Quantization format_;
};

/// For a piece that no scale ties to the rest.
QuantizedWeight read_piece(const StoredWeight& module, const WeightPart& piece,
                           const ModuleTarget& target) {
  if (target.keeps_codes) {
    return module.read_part(piece);
  }
  WeightSpec stored = module.spec;
  stored.n = piece.outputs.count;
  stored.k = piece.inputs.count;
  if (stored != target.spec || stored.scheme.weights) {
    return rounded(module, module.read_part(piece), target.spec);
  }
  // Floats that are used as they are need only be checked, and may be most of a model.
  const auto check = [&](const QuantizedWeight& band) {
    std::ignore = rounded(module, band, target.spec);
  };
  module.for_each_band(module.band_rows(), check, piece);
  return module.read_part(piece);
}

}  // namespace

std::int64_t ModuleShare::output_count() const {
  std::int64_t count = 0;
  for (const Interval& rows : outputs) {
    count += rows.count;
  }
  return count;
}

Indices ModuleShare::output_indices() const {
  Indices indices;
  for (const Interval& rows : outputs) {
    const Indices more = index_range(rows.first, rows.count, rows.end());
    indices.insert(indices.end(), more.begin(), more.end());
  }
  return indices;
}

QuantizedWeight rounded(const StoredWeight& weight, const QuantizedWeight& rows,
                        const WeightSpec& spec) {
  Tensor values = floats_of(weight, rows);
  if (!spec.scheme.weights && values.dtype() != spec.element) {
    values = convert(values, spec.element);
  }
  return blaming(weight, [&] { return quantize(values, spec.scheme); });
}

QuantizedWeight read_share(const StoredWeight& module, const ModuleShare& share,
                           const ModuleTarget& target) {
  if (share.ranks && !target.keeps_codes && target.spec.scheme.weights) {
    return join(ShareQuantizer(module, share, target).pieces());
  }
  std::vector<QuantizedWeight> pieces;
  pieces.reserve(share.outputs.size());
  for (const Interval& outputs : share.outputs) {
    pieces.push_back(read_piece(module, {outputs, share.inputs}, target));
  }
  return join(pieces);
}

}  // namespace narrowgauge
