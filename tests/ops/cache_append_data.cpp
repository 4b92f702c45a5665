#include "ops/cache_append_data.h"

#include <algorithm>
#include <cmath>

#include "formats/numbers.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Parts = CacheAppend::Parts;
using Problem = CacheAppend::Problem;

/// Where keys and values begin in a row of all three, and where it ends.
struct Columns {
  explicit Columns(const Heads& heads)
      : keys(heads.query * heads.size),
        values(keys + heads.key_value * heads.size),
        end(values + heads.key_value * heads.value_size()) {}

  std::int64_t keys;
  std::int64_t values;
  std::int64_t end;
};

Tensor make_qkv(const Problem& problem) {
  const std::int64_t columns = Columns(problem.heads).end;
  std::vector<float> numbers = Random(1).bells(problem.tokens * columns);
  if (problem.tokens > 1) {
    std::fill_n(&numbers[columns], columns, 0.0F);
  }
  return tensor_of(problem.dtype, {problem.tokens, columns}, numbers);
}

std::vector<std::int32_t> make_positions(const CacheAppendCase& entry) {
  std::vector<std::int32_t> positions;
  for (const auto [cached, added] : entry.sequences) {
    for (std::int32_t index = cached; index < cached + added; ++index) {
      positions.push_back(entry.position_offset + index);
    }
  }
  const std::vector<std::int32_t> other_axes =
      Random(4).indices((entry.problem.rotation.axes - 1) * entry.problem.tokens, 1000);
  positions.insert(positions.end(), other_axes.begin(), other_axes.end());
  return positions;
}

std::vector<float> make_frequencies(const Rotation& rotation) {
  std::vector<float> frequencies;
  const auto add_row = [&](float base) {
    for (std::int64_t pair = 0; pair < rotation.pairs(); ++pair) {
      const float share = static_cast<float>(pair) / static_cast<float>(rotation.pairs());
      frequencies.push_back(std::pow(base, -share));
    }
  };
  add_row(10000);
  if (rotation.extension) {
    add_row(70000);
  }
  return frequencies;
}

CacheAppendData::NormParameters make_norm(Random random, const CacheAppendCase& entry,
                                          std::int64_t heads) {
  const std::optional<HeadNorm>& norm = entry.problem.norm;
  if (!norm) {
    return {};
  }
  const std::int64_t count =
      (norm->span == HeadNorm::Span::head ? 1 : heads) * entry.problem.heads.size;
  return {.weight = random.bells(entry.norm_weight ? count : 0, 0.5F),
          .bias = random.bells(entry.norm_bias ? count : 0, 0.25F)};
}

/// The first head's is `first` times a power of two, so that 1 leaves ties to round.
std::vector<float> make_scales(const Problem& problem, float first) {
  if (!problem.cache.codes || problem.cache.token_scales) {
    return {};
  }
  std::vector<float> scales = {first * (problem.cache.codes == DType::i8 ? 0x1p-6F : 0x1p-8F)};
  while (std::ssize(scales) < problem.heads.key_value) {
    scales.push_back(scales.back() * 1.3F);
  }
  return scales;
}

/// The matrices of a run.
struct Sources {
  Matrix queries;
  Matrix keys;
  Matrix values;
  /// Begins with the prepared queries.
  Placed output;
};

Sources place_fused(Rig& rig, const Tensor& qkv, const Columns& columns, Spacing spacing) {
  const Placed placed = rig.output(qkv, spacing);
  const auto from = [&](std::int64_t column) {
    return Matrix{placed.matrix.data + bytes_of(qkv.dtype(), column), placed.matrix.row_bytes};
  };
  return {from(0), from(columns.keys), from(columns.values), placed};
}

Sources place_separate(Rig& rig, const Tensor& qkv, const Columns& columns, Spacing spacing) {
  const auto part = [&](std::int64_t first, std::int64_t end) {
    return convert(qkv.slice(1, first, end), qkv.dtype());
  };
  return {.queries = rig.input(part(0, columns.keys), spacing),
          .keys = rig.input(part(columns.keys, columns.values), Spacing::padded),
          .values = rig.input(part(columns.values, columns.end), Spacing::reversed),
          .output = rig.output(qkv.dtype(), {rows_of(qkv), columns.keys}, Spacing::padded)};
}

/// What the problem has no use for becomes null, so that touching it faults.
void drop_unused(CacheAppend::Operands& operands, const Problem& problem) {
  if (problem.parts == Parts::keys_and_values) {
    operands.queries = {};
    operands.prepared_queries = {};
    operands.query_norm = {};
  }
  if (problem.parts == Parts::queries) {
    operands.keys = {};
    operands.key_norm = {};
    operands.cache = {};
    operands.batch.page_table = nullptr;
  }
  if (problem.parts == Parts::queries || problem.cache.latent) {
    operands.values = {};
  }
  if (!problem.cache.codes) {
    operands.cache.key_scales = nullptr;
    operands.cache.value_scales = nullptr;
  }
  if (!problem.rotation.extension) {
    operands.batch.lengths = nullptr;
  }
}

}  // namespace

CacheAppendData::CacheAppendData(const CacheAppendCase& entry)
    : entry(entry),
      batch(entry.sequences, entry.problem.heads, entry.problem.cache.page_tokens, {},
            entry.paging),
      qkv(make_qkv(entry.problem)),
      positions(make_positions(entry)),
      frequencies(make_frequencies(entry.problem.rotation)),
      query_norm(make_norm(Random(2), entry, entry.problem.heads.query)),
      key_norm(make_norm(Random(3), entry, entry.problem.heads.key_value)),
      key_scales(make_scales(entry.problem, 1.1F)),
      value_scales(make_scales(entry.problem, 1)) {
  if (const Rotation& rotation = entry.problem.rotation; rotation.axes > 1) {
    pair_axes = Random(5).indices(rotation.pairs(), rotation.axes);
  }
}

CacheAppendData::Results CacheAppendData::run(Rig& rig, const Problem& problem) const {
  const Columns columns(problem.heads);
  const bool is_fused = entry.layout == CacheAppendCase::Layout::fused;
  const auto place = is_fused ? place_fused : place_separate;
  const Sources sources = place(rig, convert(qkv, problem.dtype), columns, entry.spacing);

  const auto place_scales = [&](const std::vector<float>& calibrated) {
    return calibrated.empty()
               ? rig.output(DType::f32, {batch.slots(), 1})
               : rig.output(tensor_of(DType::f32, {std::ssize(calibrated), 1}, calibrated));
  };
  const DType element = problem.cache.element(problem.dtype);
  const Placed keys = rig.output(element, {batch.slots(), problem.heads.size});
  const Placed values = rig.output(element, {batch.slots(), problem.heads.value_size()});
  const Placed scales_of_keys = place_scales(key_scales);
  const Placed scales_of_values = place_scales(value_scales);
  const CachePages pools = {.keys = keys.matrix.data,
                            .values = values.matrix.data,
                            .key_scales = reinterpret_cast<float*>(scales_of_keys.matrix.data),
                            .value_scales = reinterpret_cast<float*>(scales_of_values.matrix.data)};

  CacheAppend::Operands operands = {
      .queries = sources.queries,
      .keys = sources.keys,
      .values = sources.values,
      .prepared_queries = sources.output.matrix,
      .rotation = {rig.input(frequencies), rig.input(pair_axes)},
      .query_norm = {rig.input(query_norm.weight), rig.input(query_norm.bias)},
      .key_norm = {rig.input(key_norm.weight), rig.input(key_norm.bias)},
      .batch = batch.place(rig),
      .cache = batch.address(pools, problem.cache, problem.dtype)};
  operands.batch.positions = rig.input(positions);
  drop_unused(operands, problem);
  rig.run<CacheAppend>(problem, operands);

  const Tensor output = Rig::read(sources.output);
  if (is_fused) {
    EXPECT_TRUE(all_equal(output.slice(1, columns.keys, columns.end),
                          qkv.slice(1, columns.keys, columns.end)))
        << "the keys or values beside the queries were written";
  }
  return {.queries = convert(output.slice(1, 0, columns.keys), problem.dtype),
          .keys = Rig::read(keys),
          .values = Rig::read(values),
          .key_scales = Rig::read(scales_of_keys),
          .value_scales = Rig::read(scales_of_values)};
}

}  // namespace narrowgauge::test
