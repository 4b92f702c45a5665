#include "ops/attention_tables.h"

#include <algorithm>

#include "layers/position_bias.h"
#include "support/data.h"

namespace narrowgauge::test {
namespace {

/// Rows take turns at being scattered, in runs long enough to hide whole steps, and empty.
AttentionTables::Flags make_flags(Random& random, std::int64_t rows, std::int64_t columns) {
  AttentionTables::Flags flags(rows, std::vector<bool>(columns));
  for (std::int64_t row = 0; row < rows; ++row) {
    if (row % 5 == 3) {
      continue;
    }
    bool is_set = random.below(2) == 0;
    for (std::int64_t column = 0; column < columns; is_set = !is_set) {
      const std::int64_t run =
          std::min<std::int64_t>(1 + random.below(row % 2 == 0 ? 300 : 3), columns - column);
      std::fill_n(flags[row].begin() + column, run, is_set);
      column += run;
    }
  }
  return flags;
}

BitRows place_bits(Rig& rig, const AttentionTables::Flags& flags) {
  if (flags.empty()) {
    return {};
  }
  const std::int64_t row_words = ceil_div(std::ssize(flags[0]), std::int64_t{32});
  std::vector<std::int32_t> words(flags.size() * row_words);
  for (std::size_t row = 0; row < flags.size(); ++row) {
    for (std::size_t bit = 0; bit < flags[row].size(); ++bit) {
      words[row * row_words + bit / 32] |= (flags[row][bit] ? 1 : 0) << bit % 32;
    }
  }
  return {.data = reinterpret_cast<const std::uint32_t*>(rig.input(words)), .row_words = row_words};
}

}  // namespace

AttentionTables::AttentionTables(const AttentionCase& entry) {
  const Attend::Problem& problem = entry.problem;
  const BatchShape& batch = problem.batch;
  const std::int64_t heads = problem.heads.query;
  Random random(4);

  if (problem.score.bias == Score::Bias::alibi) {
    // Gentle enough for the farthest keys to keep some weight.
    bias = alibi_slopes(heads);
    for (float& slope : bias) {
      slope *= 32.0F / static_cast<float>(problem.max_seen_keys());
    }
  } else if (problem.score.bias == Score::Bias::by_distance) {
    reach = 40;
    bias = random.bells(heads * (2 * reach + 1));
  } else if (problem.score.bias == Score::Bias::by_pair) {
    reach = batch.max_keys;
    bias = random.bells(heads * reach * reach);
  }
  if (problem.score.learned_sinks) {
    for (std::int64_t head = 0; head < heads; ++head) {
      sinks.push_back(random.uniform(0, 9));
    }
  }

  if (problem.mask.extent == Mask::Extent::prefix) {
    // Some end before the new tokens, some among them and some after them.
    for (const auto [cached, added] : entry.sequences) {
      prefix_lengths.push_back(std::max(0, cached - 4 + random.below(added + 12)));
    }
  }
  if (problem.mask.padded) {
    padding = make_flags(random, batch.sequences, batch.max_keys);
  }
  if (problem.mask.custom != Mask::Custom::none) {
    const bool all_keys = problem.mask.custom == Mask::Custom::all_keys;
    custom = make_flags(random, batch.tokens, all_keys ? batch.max_keys : batch.max_new_tokens);
  }
  if (problem.mask.custom == Mask::Custom::tree) {
    for (const Sequence& sequence : entry.sequences) {
      add_tree(random, sequence.added);
    }
  }
}

void AttentionTables::add_tree(Random& random, std::int32_t tokens) {
  const std::int64_t first_row = std::ssize(depths);
  // The parent is one of the last three tokens, or the cache itself.
  std::vector<std::int32_t> parents;
  for (std::int32_t token = 0; token < tokens; ++token) {
    const std::int32_t parent = parents.emplace_back(std::max(token - 1 - random.below(3), -1));
    depths.push_back(parent < 0 ? 0 : depths[first_row + parent] + 1);
  }
  for (std::int32_t token = 0; token < tokens; ++token) {
    std::vector<bool>& seen = custom[first_row + token];
    if (token % 2 == 0) {
      seen.assign(seen.size(), false);
      for (std::int32_t ancestor = token; ancestor >= 0; ancestor = parents[ancestor]) {
        seen[ancestor] = true;
      }
    }
    for (std::int32_t other = 0; other < tokens; ++other) {
      seen[other] = seen[other] && depths[first_row + other] <= depths[first_row + token];
    }
  }
}

ScoreTables AttentionTables::place_score(Rig& rig) const {
  return {.bias = rig.input(bias), .reach = reach, .sinks = rig.input(sinks)};
}

MaskTables AttentionTables::place_mask(Rig& rig) const {
  return {.prefix_lengths = rig.input(prefix_lengths),
          .padding = place_bits(rig, padding),
          .custom = place_bits(rig, custom),
          .depths = rig.input(depths)};
}

}  // namespace narrowgauge::test
