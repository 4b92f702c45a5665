#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace narrowgauge::reference {
namespace {

/// Where one key/value head of one sequence keeps its tokens.
struct CachedHead {
  const std::int32_t* pages = nullptr;
  std::int64_t head = 0;
  Heads heads;
  std::int64_t page_tokens = 0;
  DType dtype = DType::f32;

  /// In bytes, from the start of the keys or of the values.
  [[nodiscard]] std::int64_t offset(std::int64_t token) const {
    const std::int64_t page = pages[token / page_tokens];
    const std::int64_t slot = (page * heads.key_value + head) * page_tokens + token % page_tokens;
    return bytes_of(dtype, slot * heads.size);
  }
};

template <class Problem>
CachedHead cached_head(const Problem& problem, const BatchTables& batch, std::int64_t row,
                       std::int64_t head) {
  return {.pages = batch.page_table + batch.sequence_of[row] * batch.table_stride,
          .head = head,
          .heads = problem.heads,
          .page_tokens = problem.cache.page_tokens,
          .dtype = problem.dtype};
}

/// How many tokens of its sequence come before a row of the batch.
std::int64_t index_in_sequence(const BatchTables& batch, std::int64_t row) {
  const std::int32_t sequence = batch.sequence_of[row];
  return batch.cached[sequence] + row - batch.first_token[sequence];
}

void normalise(std::span<float> channels, const HeadNorm& norm, const float* weights) {
  const double mean_square = dot(channels, channels) / static_cast<double>(channels.size());
  const double deviation = std::sqrt(mean_square + norm.epsilon);
  for (std::size_t i = 0; i < channels.size(); ++i) {
    channels[i] = static_cast<float>(channels[i] / deviation * weights[i]);
  }
}

void rotate(std::span<float> channels, const Rotation& rotation,
            const CacheAppend::Operands& operands, std::int64_t row) {
  const BatchTables& batch = operands.batch;
  const std::int64_t half = rotation.pairs();
  for (std::int64_t pair = 0; pair < half; ++pair) {
    const float frequency = rotation.frequency(operands.rotation.frequencies, pair,
                                               batch.lengths[batch.sequence_of[row]]);
    const double angle = static_cast<float>(batch.positions[row]) * frequency;
    const double cosine = rotation.amplitude * std::cos(angle);
    const double sine = rotation.amplitude * std::sin(angle);
    const double first = channels[pair];
    const double second = channels[pair + half];
    channels[pair] = static_cast<float>(first * cosine - second * sine);
    channels[pair + half] = static_cast<float>(second * cosine + first * sine);
  }
}

void append_row(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
                std::int64_t row) {
  const Heads& heads = problem.heads;
  const std::int64_t head_bytes = bytes_of(problem.dtype, heads.size);
  std::byte* queries = operands.queries.row(row);
  const std::byte* keys = queries + heads.query * head_bytes;
  const std::byte* values = keys + heads.key_value * head_bytes;

  const auto store_rotated = [&](const std::byte* source, const float* weights, std::byte* target) {
    std::vector<float> channels = read(source, problem.dtype, heads.size);
    if (problem.norm) {
      normalise(channels, *problem.norm, weights);
    }
    rotate(channels, problem.rotation, operands, row);
    store_numbers(target, problem.dtype, channels);
  };
  for (std::int64_t head = 0; head < heads.query; ++head) {
    std::byte* query = queries + head * head_bytes;
    store_rotated(query, operands.query_norm.weight, query);
  }
  const std::int64_t token = index_in_sequence(operands.batch, row);
  for (std::int64_t head = 0; head < heads.key_value; ++head) {
    const std::int64_t offset = cached_head(problem, operands.batch, row, head).offset(token);
    store_rotated(keys + head * head_bytes, operands.key_norm.weight, operands.cache.keys + offset);
    std::copy_n(values + head * head_bytes, head_bytes, operands.cache.values + offset);
  }
}

/// One head of one new token.
struct Query {
  std::int64_t row = 0;
  std::int64_t head = 0;
  std::int64_t sequence = 0;
  /// Within that sequence.
  std::int64_t index = 0;
};

double bias_of(Score::Bias bias, const ScoreTables& tables, const Query& query, std::int64_t key) {
  const std::int64_t reach = tables.reach;
  const std::int64_t distance = key - query.index;
  switch (bias) {
    case Score::Bias::none:
      break;
    case Score::Bias::alibi:
      return tables.bias[query.head] * static_cast<double>(distance);
    case Score::Bias::by_distance:
      return tables
          .bias[query.head * (2 * reach + 1) + reach + std::clamp(distance, -reach, reach)];
    case Score::Bias::by_pair:
      return tables.bias[(query.head * reach + query.index) * reach + key];
  }
  return 0;
}

bool is_set(const BitRows& bits, std::int64_t row, std::int64_t bit) {
  return (bits.row(row)[bit / 32] >> bit % 32 & 1) != 0;
}

bool passes(const BlockSparsity& sparsity, const Query& query, std::int64_t key) {
  const std::int64_t block = key / sparsity.block_tokens;
  return query.index / sparsity.block_tokens - block < sparsity.local_blocks ||
         (block + query.head * sparsity.head_step + 1) % sparsity.stride == 0;
}

std::vector<std::int64_t> seen_keys(const Mask& mask, const Attend::Operands& operands,
                                    const Query& query) {
  const BatchTables& batch = operands.batch;
  const MaskTables& tables = operands.mask;
  const std::int64_t cached = batch.cached[query.sequence];
  const std::int64_t added =
      batch.first_token[query.sequence + 1] - batch.first_token[query.sequence];
  const std::int64_t length = mask.extent == Mask::Extent::cross ? cached : cached + added;
  const std::int64_t first_bit_key = mask.custom == Mask::Custom::tree ? cached : 0;

  std::vector<std::int64_t> keys;
  for (std::int64_t key = 0; key < length; ++key) {
    const bool in_extent =
        key <= query.index || mask.extent == Mask::Extent::all ||
        (mask.extent == Mask::Extent::prefix && key < tables.prefix_lengths[query.sequence]);
    const bool in_window = key < mask.sink_tokens || key >= mask.first_key(query.index);
    const bool in_blocks = !mask.sparsity || passes(*mask.sparsity, query, key);
    const bool is_real = !mask.padded || is_set(tables.padding, query.sequence, key);
    const bool is_chosen = mask.custom == Mask::Custom::none || key < first_bit_key ||
                           is_set(tables.custom, query.row, key - first_bit_key);
    if (in_extent && in_window && in_blocks && is_real && is_chosen) {
      keys.push_back(key);
    }
  }
  return keys;
}

void attend(const Attend::Problem& problem, const Attend::Operands& operands, std::int64_t row,
            std::int64_t head) {
  const std::int64_t size = problem.heads.size;
  const std::int64_t head_offset = bytes_of(problem.dtype, head * size);
  const CachedHead cached = cached_head(problem, operands.batch, row, head / problem.heads.group());
  const std::vector<float> query_channels =
      read(operands.queries.row(row) + head_offset, problem.dtype, size);
  const Query query = {.row = row,
                       .head = head,
                       .sequence = operands.batch.sequence_of[row],
                       .index = index_in_sequence(operands.batch, row)};
  const std::vector<std::int64_t> keys = seen_keys(problem.mask, operands, query);
  std::vector<float> channels(size);

  const Score& score = problem.score;
  const double scale = score.scale_at(query.index);
  std::vector<double> scores;
  for (const std::int64_t key : keys) {
    load_numbers(operands.cache.keys + cached.offset(key), problem.dtype, channels);
    const double scaled = scale * dot(query_channels, channels);
    scores.push_back((score.softcap ? soft_capped(scaled, *score.softcap) : scaled) +
                     bias_of(score.bias, operands.score, query, key));
  }
  if (score.learned_sinks) {
    scores.push_back(operands.score.sinks[head]);
  }

  double best = std::numeric_limits<double>::lowest();
  for (const double value : scores) {
    best = std::max(best, value);
  }
  double total = 0;
  std::vector<double> weights;
  for (const double value : scores) {
    total += weights.emplace_back(std::exp(value - best));
  }
  std::vector<double> sums(size);
  for (std::size_t seen = 0; seen < keys.size(); ++seen) {
    load_numbers(operands.cache.values + cached.offset(keys[seen]), problem.dtype, channels);
    for (std::int64_t i = 0; i < size; ++i) {
      sums[i] += weights[seen] * channels[i];
    }
  }
  for (std::int64_t i = 0; i < size; ++i) {
    channels[i] = total == 0 ? 0 : static_cast<float>(sums[i] / total);
  }
  store_numbers(operands.output.row(row) + head_offset, problem.dtype, channels);
}

}  // namespace

void compute(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
             int threads) {
  const Workload rows = {.items = problem.tokens,
                         .item_cost = problem.heads.query * problem.heads.size,
                         .threads = threads};
  parallel_for(rows, [&](std::int64_t row) { append_row(problem, operands, row); });
}

void compute(const Attend::Problem& problem, const Attend::Operands& operands, int threads) {
  const std::int64_t heads = problem.heads.query;
  const Workload queries = {.items = problem.batch.tokens * heads,
                            .item_cost = problem.batch.max_keys * problem.heads.size,
                            .threads = threads};
  parallel_for(queries, [&](std::int64_t query) {
    attend(problem, operands, query / heads, query % heads);
  });
}

}  // namespace narrowgauge::reference
