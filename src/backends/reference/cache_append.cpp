#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/encoding.h"
#include "backends/reference/kernels.h"
#include "backends/reference/paged_cache.h"
#include "core/parallel.h"

namespace narrowgauge::reference {
namespace {

using Problem = CacheAppend::Problem;
using Operands = CacheAppend::Operands;

/// The heads of one token, side by side.
using Row = std::vector<float>;

Row read_clipped(const Problem& problem, const std::byte* source, std::int64_t count) {
  Row channels = read(source, problem.dtype, count);
  if (problem.clip) {
    for (float& channel : channels) {
      channel = std::clamp(channel, -*problem.clip, *problem.clip);
    }
  }
  return channels;
}

/// Channels that share their statistics. Their parameters begin at `first_parameter`.
void normalise(std::span<float> channels, const HeadNorm& norm, const HeadNormTables& tables,
               std::int64_t first_parameter) {
  const auto count = static_cast<double>(channels.size());
  const double mean = norm.kind == NormKind::layer
                          ? std::accumulate(channels.begin(), channels.end(), 0.0) / count
                          : 0;
  double squares = 0;
  for (const float channel : channels) {
    squares += (channel - mean) * (channel - mean);
  }
  const double deviation = std::sqrt(squares / count + norm.epsilon);
  for (std::int64_t i = 0; i < std::ssize(channels); ++i) {
    const double weight = tables.weight != nullptr ? tables.weight[first_parameter + i] : 1;
    const double bias = tables.bias != nullptr ? tables.bias[first_parameter + i] : 0;
    channels[i] = static_cast<float>((channels[i] - mean) / deviation * weight + bias);
  }
}

void rotate(std::span<float> head, const Problem& problem, const Operands& operands,
            std::int64_t row) {
  const Rotation& rotation = problem.rotation;
  const BatchTables& batch = operands.batch;
  const std::int64_t length = rotation.extension ? batch.lengths[batch.sequence_of[row]] : 0;
  for (std::int64_t pair = 0; pair < rotation.pairs(); ++pair) {
    const std::int64_t axis = rotation.axes > 1 ? operands.rotation.pair_axes[pair] : 0;
    const double angle = static_cast<float>(batch.positions[axis * problem.tokens + row]) *
                         rotation.frequency(operands.rotation.frequencies, pair, length);
    const double cosine = rotation.amplitude * std::cos(angle);
    const double sine = rotation.amplitude * std::sin(angle);
    const std::int64_t channel = rotation.channel_of(pair);
    const double first = head[channel];
    const double second = head[channel + rotation.distance()];
    head[channel] = static_cast<float>(first * cosine - second * sine);
    head[channel + rotation.distance()] = static_cast<float>(second * cosine + first * sine);
  }
}

/// The queries or the keys.
struct Source {
  Matrix matrix;
  std::int64_t heads = 0;
  HeadNormTables norm;
};

Row prepare(const Problem& problem, const Operands& operands, const Source& source,
            std::int64_t row) {
  const std::int64_t size = problem.heads.size;
  Row channels = read_clipped(problem, source.matrix.row(row), source.heads * size);
  if (const std::optional<HeadNorm>& norm = problem.norm) {
    const std::int64_t span = norm->span == HeadNorm::Span::all_heads ? source.heads * size : size;
    for (std::int64_t first = 0; first < std::ssize(channels); first += span) {
      normalise(std::span(channels).subspan(first, span), *norm, source.norm,
                norm->span == HeadNorm::Span::head ? 0 : first);
    }
  }
  for (std::int64_t head = 0; head < source.heads; ++head) {
    rotate(std::span(channels).subspan(head * size, size), problem, operands, row);
  }
  return channels;
}

/// The keys or the values of a cache.
struct Pool {
  std::byte* rows = nullptr;
  float* scales = nullptr;
};

/// Leaves only the cast to do, and stores the scale if it is the token's own.
void encode(std::span<float> head, const CacheFormat& format, float& scale) {
  Encoding encoding;
  if (format.token_scales) {
    encoding = computed_encoding(format.codes.value(), largest_magnitude(head));
    scale = encoding.scale;
  } else {
    encoding.multiplier = 1 / scale;
  }
  std::ranges::transform(head, head.begin(), encoding);
}

void append(Row channels, const Pool& pool, const Problem& problem, const BatchTables& batch,
            std::int64_t row) {
  const DType element = problem.cache.element(problem.dtype);
  const std::int64_t size = std::ssize(channels) / problem.heads.key_value;
  for (std::int64_t head = 0; head < problem.heads.key_value; ++head) {
    const CacheSlot slot = slot_of(
        problem, batch,
        {.sequence = batch.sequence_of[row], .head = head, .token = index_in_sequence(batch, row)});
    const std::span stored = std::span(channels).subspan(head * size, size);
    if (problem.cache.codes) {
      encode(stored, problem.cache, pool.scales[slot.scale]);
    }
    store_numbers(pool.rows + bytes_of(element, slot.row * size), element, stored);
  }
}

void compute_row(const Problem& problem, const Operands& operands, std::int64_t row) {
  const Heads& heads = problem.heads;
  const CachePages& cache = operands.cache;
  if (problem.parts != CacheAppend::Parts::keys_and_values) {
    const Source queries = {operands.queries, heads.query, operands.query_norm};
    store_numbers(operands.prepared_queries.row(row), problem.dtype,
                  prepare(problem, operands, queries, row));
  }
  if (problem.parts == CacheAppend::Parts::queries) {
    return;
  }
  const Source keys = {operands.keys, heads.key_value, operands.key_norm};
  append(prepare(problem, operands, keys, row), {cache.keys, cache.key_scales}, problem,
         operands.batch, row);
  if (!problem.cache.latent) {
    append(read_clipped(problem, operands.values.row(row), heads.key_value * heads.value_size()),
           {cache.values, cache.value_scales}, problem, operands.batch, row);
  }
}

}  // namespace

void compute(const Problem& problem, const Operands& operands, int threads) {
  const Workload rows = {.items = problem.tokens,
                         .item_cost = problem.heads.query * problem.heads.size,
                         .threads = threads};
  parallel_for(rows, [&](std::int64_t row) { compute_row(problem, operands, row); });
}

}  // namespace narrowgauge::reference
