#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/reference/kernels.h"
#include "backends/reference/paged_cache.h"
#include "core/parallel.h"

namespace narrowgauge::reference {
namespace {

using Problem = Attend::Problem;
using Operands = Attend::Operands;

/// A token of a sequence.
struct Token {
  /// In the cache.
  std::int64_t index = 0;
  /// In its text, which differs only in a tree.
  std::int64_t place = 0;
};

Token token_at(const Mask& mask, const Operands& operands, std::int64_t sequence,
               std::int64_t index) {
  const std::int64_t cached = operands.batch.cached[sequence];
  if (mask.custom != Mask::Custom::tree || index < cached) {
    return {.index = index, .place = index};
  }
  const std::int64_t row = operands.batch.first_token[sequence] + index - cached;
  return {.index = index, .place = cached + operands.mask.depths[row]};
}

/// One head of one new token.
struct Query {
  std::int64_t row = 0;
  std::int64_t head = 0;
  std::int64_t sequence = 0;
  Token token;
};

double bias_of(Score::Bias bias, const ScoreTables& tables, const Query& query, const Token& key) {
  const std::int64_t reach = tables.reach;
  const std::int64_t distance = key.place - query.token.place;
  switch (bias) {
    case Score::Bias::none:
      break;
    case Score::Bias::alibi:
      return tables.bias[query.head] * static_cast<double>(distance);
    case Score::Bias::by_distance:
      return tables
          .bias[query.head * (2 * reach + 1) + reach + std::clamp(distance, -reach, reach)];
    case Score::Bias::by_pair:
      return tables.bias[(query.head * reach + query.token.place) * reach + key.place];
  }
  return 0;
}

bool is_set(const BitRows& bits, std::int64_t row, std::int64_t bit) {
  return (bits.row(row)[bit / 32] >> bit % 32 & 1) != 0;
}

bool passes(const BlockSparsity& sparsity, const Query& query, const Token& key) {
  const std::int64_t block = key.place / sparsity.block_tokens;
  return query.token.place / sparsity.block_tokens - block < sparsity.local_blocks ||
         (block + query.head * sparsity.head_step + 1) % sparsity.stride == 0;
}

std::vector<Token> seen_keys(const Mask& mask, const Operands& operands, const Query& query) {
  const BatchTables& batch = operands.batch;
  const MaskTables& tables = operands.mask;
  const std::int64_t cached = batch.cached[query.sequence];
  const std::int64_t added =
      batch.first_token[query.sequence + 1] - batch.first_token[query.sequence];
  const std::int64_t length = mask.extent == Mask::Extent::cross ? cached : cached + added;
  const std::int64_t first_bit_key = mask.custom == Mask::Custom::tree ? cached : 0;

  std::vector<Token> keys;
  for (std::int64_t index = 0; index < length; ++index) {
    const Token key = token_at(mask, operands, query.sequence, index);
    const bool in_extent =
        index <= query.token.index || mask.extent == Mask::Extent::all ||
        (mask.extent == Mask::Extent::prefix && index < tables.prefix_lengths[query.sequence]);
    const bool in_window =
        key.place < mask.sink_tokens || key.place >= mask.first_key(query.token.place);
    const bool in_blocks = !mask.sparsity || passes(*mask.sparsity, query, key);
    const bool is_real = !mask.padded || is_set(tables.padding, query.sequence, index);
    const bool is_chosen = mask.custom == Mask::Custom::none || index < first_bit_key ||
                           is_set(tables.custom, query.row, index - first_bit_key);
    if (in_extent && in_window && in_blocks && is_real && is_chosen) {
      keys.push_back(key);
    }
  }
  return keys;
}

CacheSlot key_slot(const Problem& problem, const Operands& operands, const Query& query,
                   const Token& key) {
  const CacheEntry entry = {
      .sequence = query.sequence, .head = query.head / problem.heads.group(), .token = key.index};
  return slot_of(problem, operands.batch, entry);
}

std::vector<double> scores_of(const Problem& problem, const Operands& operands, const Query& query,
                              const std::vector<Token>& keys) {
  const Score& score = problem.score;
  const std::int64_t size = problem.heads.size;
  const DType element = problem.cache.element(problem.dtype);
  const std::vector<float> query_channels =
      read(operands.queries.row(query.row) + bytes_of(problem.dtype, query.head * size),
           problem.dtype, size);
  const double scale = score.scale_at(query.token.place);

  std::vector<float> channels(size);
  std::vector<double> scores;
  for (const Token& key : keys) {
    const CacheSlot slot = key_slot(problem, operands, query, key);
    load_numbers(operands.cache.keys + bytes_of(element, slot.row * size), element, channels);
    const double key_scale = problem.cache.codes ? operands.cache.key_scales[slot.scale] : 1;
    const double scaled = scale * key_scale * dot(query_channels, channels);
    scores.push_back((score.softcap ? soft_capped(scaled, *score.softcap) : scaled) +
                     bias_of(score.bias, operands.score, query, key));
  }
  return scores;
}

/// A mean of values, under weights that are the exponentials of scores.
class WeightedMean {
 public:
  explicit WeightedMean(std::int64_t size) : sums_(size) {}

  /// `value` is multiplied by `scale`; if it is empty, it is zero.
  void add(double score, std::span<const float> value, double scale = 1) {
    if (score > best_) {
      const double factor = std::exp(best_ - score);
      total_ *= factor;
      for (double& sum : sums_) {
        sum *= factor;
      }
      best_ = score;
    }
    const double weight = std::exp(score - best_);
    total_ += weight;
    for (std::size_t i = 0; i < value.size(); ++i) {
      sums_[i] += weight * scale * value[i];
    }
  }

  [[nodiscard]] std::vector<float> mean() const {
    std::vector<float> channels(sums_.size());
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      channels[i] = total_ == 0 ? 0 : static_cast<float>(sums_[i] / total_);
    }
    return channels;
  }

  [[nodiscard]] float log_sum() const { return static_cast<float>(best_ + std::log(total_)); }

 private:
  /// The score whose weight is one.
  double best_ = std::numeric_limits<double>::lowest();
  double total_ = 0;
  std::vector<double> sums_;
};

void attend(const Problem& problem, const Operands& operands, const Query& query) {
  const std::vector<Token> keys = seen_keys(problem.mask, operands, query);
  const std::vector<double> scores = scores_of(problem, operands, query, keys);
  const std::int64_t size = problem.heads.value_size();
  const std::int64_t stride = problem.cache.value_stride(problem.heads);
  const DType element = problem.cache.element(problem.dtype);

  WeightedMean result(size);
  std::vector<float> channels(size);
  for (std::size_t seen = 0; seen < keys.size(); ++seen) {
    const CacheSlot slot = key_slot(problem, operands, query, keys[seen]);
    load_numbers(operands.cache.values + bytes_of(element, slot.row * stride), element, channels);
    result.add(scores[seen], channels,
               problem.cache.codes ? operands.cache.value_scales[slot.scale] : 1);
  }
  if (problem.score.learned_sinks) {
    result.add(operands.score.sinks[query.head], {});
  }

  std::byte* output = operands.output.row(query.row) + bytes_of(problem.dtype, query.head * size);
  const std::int64_t log_sum = query.row * problem.heads.query + query.head;
  if (problem.log_sums == Attend::LogSums::merged) {
    result.add(operands.log_sums[log_sum], read(output, problem.dtype, size));
  }
  store_numbers(output, problem.dtype, result.mean());
  if (problem.log_sums != Attend::LogSums::unused) {
    operands.log_sums[log_sum] = result.log_sum();
  }
}

}  // namespace

void compute(const Problem& problem, const Operands& operands, int threads) {
  const std::int64_t heads = problem.heads.query;
  const Workload queries = {.items = problem.batch.tokens * heads,
                            .item_cost = problem.batch.max_keys * problem.heads.size,
                            .threads = threads};
  parallel_for(queries, [&](std::int64_t item) {
    const std::int64_t row = item / heads;
    const std::int64_t sequence = operands.batch.sequence_of[row];
    const Token token =
        token_at(problem.mask, operands, sequence, index_in_sequence(operands.batch, row));
    attend(problem, operands,
           {.row = row, .head = item % heads, .sequence = sequence, .token = token});
  });
}

}  // namespace narrowgauge::reference
