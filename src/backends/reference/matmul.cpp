#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/reference/kernels.h"
#include "backends/reference/layout.h"
#include "core/parallel.h"

// Both operands are decoded to double, which holds a code times its scales without rounding.
namespace narrowgauge::reference {
namespace {

using Values = std::vector<double>;

/// Raw sums leave out the scales of tokens and of channels, but not those of groups.
bool wants_raw_sums(const Matmul::Problem& problem) {
  return problem.output == DType::i32;
}

Values decode_token(const Matmul::Problem& problem, const Matmul::Operands& operands,
                    std::int64_t row) {
  const std::vector codes = read(operands.input.values.row(row), problem.input, problem.weight.k);
  Values values(codes.begin(), codes.end());
  if (!problem.has_token_scales()) {
    return values;
  }
  const TokenScales& terms = operands.input_scales;
  const std::int64_t group_columns = problem.token_group_columns();
  for (std::int64_t column = 0; column < problem.weight.k; ++column) {
    const std::int64_t group = group_columns != 0 ? column / group_columns : 0;
    const std::int64_t index = row * terms.token_stride + group;
    values[column] -= problem.has_token_zeros() ? terms.zeros[index] : 0;
    values[column] *= wants_raw_sums(problem) ? 1 : terms.scales[index];
  }
  return values;
}

Values decode_channel(const Matmul::Problem& problem, const std::byte* packed,
                      std::int64_t channel) {
  const WeightSpec& spec = problem.weight;
  const PlainLayout::Parts parts = PlainLayout::parts_of(spec, packed);
  const std::vector codes = read(parts.codes.row(channel), spec.element, spec.k);
  Values values(codes.begin(), codes.end());
  if (!spec.scheme.weights) {
    return values;
  }

  const Quantization& format = *spec.scheme.weights;
  const bool raw = wants_raw_sums(problem);
  const double outer =
      format.outer_block && !raw ? load_number(parts.outer_scales.row(channel), DType::f32, 0) : 1;
  const std::int64_t size = spec.group_size();
  for (std::int64_t group = 0; group * size < spec.k; ++group) {
    const auto term = [&](const Matrix& part, DType type) -> double {
      return load_number(part.row(channel), type, group);
    };
    const ZeroPoints kind = format.zero_points;
    const double zero = kind == ZeroPoints::integer ? term(parts.zeros, DType::i8) : 0;
    const double offset = kind == ZeroPoints::offset ? term(parts.zeros, format.scale_type) : 0;
    const double scale =
        raw && !spec.has_group_scales() ? 1 : term(parts.scales, format.scale_type);
    const std::int64_t count = std::min(size, spec.k - group * size);
    for (double& value : std::span(values).subspan(group * size, count)) {
      value = ((value - zero) * scale + offset) * outer;
    }
  }
  return values;
}

/// The rows that meet one weight. Without experts, those are all.
struct Expert {
  std::int64_t index = 0;
  std::int64_t first_row = 0;
  std::int64_t end_row = 0;
};

/// One row of the input.
struct Token {
  std::int64_t source = 0;
  Values values;
};

/// One channel of the product, for each token, up to and including the bias.
Values channel_sums(const Matmul::Problem& problem, const Matmul::Operands& operands,
                    const Expert& expert, const std::vector<Token>& tokens, std::int64_t channel) {
  const Values weights =
      decode_channel(problem, operands.weight + expert.index * operands.expert_bytes, channel);
  const std::int64_t term = expert.index * problem.weight.n + channel;
  const double bias = operands.bias != nullptr ? operands.bias[term] : 0;
  const bool adds_offset = problem.weight.has_channel_offsets && !wants_raw_sums(problem);
  Values sums(tokens.size());
  for (std::size_t row = 0; row < tokens.size(); ++row) {
    sums[row] = dot(tokens[row].values, weights) + bias;
    if (adds_offset) {
      sums[row] +=
          double{operands.channel_offsets[term]} * operands.input_scales.sums[tokens[row].source];
    }
  }
  return sums;
}

void multiply(const Matmul::Problem& problem, const Matmul::Operands& operands,
              const Expert& expert, int threads) {
  std::vector<Token> tokens;
  for (std::int64_t row = expert.first_row; row < expert.end_row; ++row) {
    const std::int64_t source = problem.rows.gathered ? operands.input.gather[row] : row;
    tokens.push_back({.source = source, .values = decode_token(problem, operands, source)});
  }
  const auto sums_of = [&](std::int64_t channel) {
    return channel_sums(problem, operands, expert, tokens, channel);
  };

  const Epilogue& epilogue = problem.epilogue;
  const Workload columns = {.items = tokens.empty() ? 0 : problem.output_columns(),
                            .item_cost = std::ssize(tokens) * problem.weight.k,
                            .threads = threads};
  parallel_for(columns, [&](std::int64_t column) {
    const Values sums = sums_of(epilogue.gated ? 2 * column : column);
    const Values linear = epilogue.gated ? sums_of(2 * column + 1) : Values();
    for (std::int64_t index = 0; index < std::ssize(tokens); ++index) {
      const std::int64_t row = expert.first_row + index;
      if (wants_raw_sums(problem)) {
        operands.output.row<std::int32_t>(row)[column] =
            static_cast<std::int32_t>(std::llround(sums[index]));
        continue;
      }
      double value = epilogue.gated ? apply_gate(epilogue.activation, epilogue.clamped_gate,
                                                 sums[index], linear[index])
                                    : activate(epilogue.activation, sums[index]);
      if (epilogue.softcap) {
        value = soft_capped(value, *epilogue.softcap);
      }
      if (operands.residual.data != nullptr) {
        value += load_number(operands.residual.row(row), problem.output, column);
      }
      store_number(operands.output.row(row), problem.output, column, static_cast<float>(value));
    }
  });
}

}  // namespace

double activate(Activation activation, double x) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  switch (activation) {
    case Activation::identity:
      break;
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu:
      return x / 2 * std::erfc(-x / sqrt2);
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x)));
  }
  return x;
}

double apply_gate(Activation activation, const std::optional<ClampedGate>& clamped, double gate,
                  double linear) {
  if (!clamped) {
    return activate(activation, gate) * linear;
  }
  // These two pass on a NaN that comes first.
  const double limit = clamped->limit;
  const double g = std::min(gate, limit);
  const double u = std::clamp(linear, -limit, limit);
  return (u + 1) * g * sigmoid(clamped->alpha * g);
}

void compute(const Matmul::Problem& problem, const Matmul::Operands& operands, int threads) {
  if (problem.rows.experts == 0) {
    multiply(problem, operands, {.end_row = problem.rows.count}, threads);
  }
  const ExpertRanges& ranges = operands.ranges;
  for (std::int64_t expert = 0; expert < problem.rows.experts; ++expert) {
    multiply(problem, operands,
             {.index = expert, .first_row = ranges.starts[expert], .end_row = ranges.ends[expert]},
             threads);
  }
}

}  // namespace narrowgauge::reference
