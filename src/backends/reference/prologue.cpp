#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/reference/encoding.h"
#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/expert_input.h"
#include "ops/scale_layouts.h"

namespace narrowgauge::reference {
namespace {

using Problem = Prologue::Problem;
using Operands = Prologue::Operands;
using Row = std::vector<float>;

Row load(const Problem& problem, const Input& input, std::int64_t row) {
  const std::byte* source = input.values.row(problem.rows.gathered ? input.gather[row] : row);
  const std::int64_t columns = problem.input_columns() * (problem.gate ? 2 : 1);
  if (!problem.column_map.strided) {
    return read(source, problem.input, columns);
  }
  Row values(columns);
  for (std::int64_t column = 0; column < columns; ++column) {
    values[column] = load_number(source + column * input.column_bytes, problem.input, 0);
  }
  return values;
}

void gate(Row& values, const Problem& problem) {
  const std::size_t half = values.size() / 2;
  for (std::size_t i = 0; i < half; ++i) {
    const double product =
        apply_gate(problem.gate.value(), problem.clamped_gate, values[i], values[half + i]);
    values[i] = round_to(problem.input, static_cast<float>(product));
  }
  values.resize(half);
}

void add_residual(Row& values, const Problem& problem, const Operands& operands, std::int64_t row) {
  const Row residual = read(operands.input.residual.row(row), problem.input, std::ssize(values));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = round_to(problem.input, values[i] + residual[i]);
  }
}

/// In double, one pass and two give the same variance.
void normalise(Row& values, const Norm& norm, const Input& input, DType type) {
  const auto parameters = [&](const void* array, float absent) {
    return array != nullptr
               ? read(static_cast<const std::byte*>(array), norm.parameters, std::ssize(values))
               : Row(values.size(), absent);
  };
  const Row weight = parameters(input.norm_weight, 1);
  const Row bias = parameters(input.norm_bias, 0);

  const auto count = static_cast<double>(values.size());
  const double mean = norm.kind == Norm::Kind::layer
                          ? std::accumulate(values.begin(), values.end(), 0.0) / count
                          : 0;
  double squares = 0;
  for (const float value : values) {
    squares += (value - mean) * (value - mean);
  }
  const double deviation = std::sqrt(squares / count + norm.epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double normed = (values[i] - mean) / deviation * weight[i] + bias[i];
    values[i] = round_to(type, static_cast<float>(normed));
  }
}

Row map_columns(const Row& values, const Problem& problem, const Input& input) {
  Row mapped(problem.columns);
  for (std::int64_t column = 0; column < problem.columns; ++column) {
    const std::int64_t source = problem.column_map.reordered_from ? input.order[column] : column;
    if (source >= 0) {
      const float multiplier = problem.column_map.multiplied ? input.multipliers[column] : 1;
      mapped[column] = round_to(problem.input, values[source] * multiplier);
    }
  }
  return mapped;
}

/// Every step before quantizing.
Row prepare_row(const Problem& problem, const Operands& operands, std::int64_t row) {
  Row values = load(problem, operands.input, row);
  if (problem.gate) {
    gate(values, problem);
  }
  if (problem.residual) {
    add_residual(values, problem, operands, row);
    if (operands.residual_sum.data != nullptr && !problem.measures) {
      store_numbers(operands.residual_sum.row(row), problem.input, values);
    }
  }
  if (problem.norm) {
    normalise(values, *problem.norm, operands.input, problem.input);
  }
  if (problem.adds_after_norm) {
    add_residual(values, problem, operands, row);
  }
  if (problem.column_map != ColumnMap{}) {
    values = map_columns(values, problem, input_of_row(problem, operands.input, row));
  }
  if (problem.clamp) {
    for (float& value : values) {
      value = std::clamp(value, problem.clamp->low, problem.clamp->high);
    }
  }
  return values;
}

/// Without experts, a scale for the whole tensor has only the place of row 0.
bool owns_scale(const Problem& problem, const Block& block, std::int64_t row) {
  return block.rows != Block::kWhole || row == 0 || problem.rows.experts != 0;
}

void quantize_row(Row& values, const Problem& problem, const Operands& operands, std::int64_t row) {
  const Quantization& quantization = problem.quantization.value();
  if (problem.sums) {
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    store_number(bytes(operands.sums), *problem.sums, row, static_cast<float>(sum));
  }
  const Given given = input_of_row(problem, operands.input, row).given;
  const Encoding encoding = row_encoding(problem, given, range_of(values));
  std::ranges::transform(values, values.begin(), encoding);
  if (problem.expands) {
    operands.outer_scales[row] = encoding.scale;
    for (float& value : values) {
      value = round_to(quantization.element, value);
    }
  } else if (owns_scale(problem, quantization.block, row)) {
    store_number(bytes(operands.scales), quantization.scale_type, row, encoding.scale);
    if (encoding.zero) {
      operands.zeros[row] = *encoding.zero;
    }
  }
}

ScaleMatrix block_scales_of(const Problem& problem) {
  return {.layout = problem.scale_layout,
          .rows = problem.rows.count,
          .columns = problem.scales_per_row()};
}

void quantize_blocks(Row& values, const Problem& problem, const Operands& operands,
                     std::int64_t row) {
  const Quantization& format = problem.quantization.value();
  const Given given = input_of_row(problem, operands.input, row).given;
  const BlockScaling scaling = {
      .quantization = format,
      .power_of_two = problem.power_of_two_scales,
      .outer = outer_scale(format, problem.scaling, given, largest_magnitude(values))};
  if (problem.expands || (format.outer_block && owns_scale(problem, *format.outer_block, row))) {
    operands.outer_scales[row] = scaling.outer;
  }

  const ScaleMatrix scales = block_scales_of(problem);
  for (std::int64_t index = 0; index < scales.columns; ++index) {
    const std::int64_t begin = index * format.block.columns;
    const std::span block =
        std::span(values).subspan(begin, std::min(format.block.columns, problem.columns - begin));
    const Encoding encoding = scaling.encoding(block);
    std::ranges::transform(block, block.begin(), encoding);
    if (!problem.expands) {
      store_number(bytes(operands.scales), format.scale_type, scales.index(row, index),
                   encoding.scale);
      continue;
    }
    for (float& value : block) {
      value = round_to(format.element, value) * encoding.scale;
    }
  }
}

}  // namespace

void compute(const Problem& problem, const Operands& operands, int threads) {
  const Workload rows = {
      .items = problem.rows.count, .item_cost = problem.columns, .threads = threads};
  if (problem.measures) {
    Row largest(problem.rows.count);
    parallel_for(rows, [&](std::int64_t row) {
      largest[row] = largest_magnitude(prepare_row(problem, operands, row));
    });
    *operands.largest = largest_magnitude(largest);
    return;
  }

  if (problem.scale_layout != ScaleLayout::row_major) {
    std::memset(operands.scales, 0, block_scales_of(problem).size());
  }
  parallel_for(rows, [&](std::int64_t row) {
    Row values = prepare_row(problem, operands, row);
    if (problem.block_columns() != 0) {
      quantize_blocks(values, problem, operands, row);
    } else if (problem.quantization) {
      quantize_row(values, problem, operands, row);
    }
    store_numbers(operands.output.row(row), problem.output(), values);
  });
}

}  // namespace narrowgauge::reference
