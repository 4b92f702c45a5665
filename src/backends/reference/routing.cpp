#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace narrowgauge::reference {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<std::int32_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float rank_of(float value) {
  return std::isnan(value) ? -kInfinity : value;
}

/// The indices of `values`, from the largest down. Ties go to the lower index.
Ids ranked(std::span<const float> values) {
  Ids ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater(),
                           [&](std::int32_t id) { return rank_of(values[id]); });
  return ids;
}

Floats softmax(Floats logits) {
  const double largest = std::ranges::max(logits, {}, rank_of);
  double sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit - largest);
  }
  for (float& logit : logits) {
    logit = static_cast<float>(std::exp(logit - largest) / sum);
  }
  return logits;
}

Floats sigmoids(Floats logits) {
  for (float& logit : logits) {
    logit = static_cast<float>(sigmoid(logit));
  }
  return logits;
}

float rank_of_group(std::span<const float> keys, GroupRank rule) {
  const Ids order = ranked(keys);
  const bool adds_second = rule == GroupRank::best_two && keys.size() > 1;
  return rank_of(keys[order[0]]) + (adds_second ? rank_of(keys[order[1]]) : 0);
}

/// The experts of the kept groups, best first.
Ids candidates(const Floats& keys, const Routing& routing) {
  const std::int64_t size = std::ssize(keys) / routing.groups;
  Floats group_ranks(routing.groups);
  for (std::int64_t group = 0; group < routing.groups; ++group) {
    group_ranks[group] =
        rank_of_group(std::span(keys).subspan(group * size, size), routing.group_rank);
  }
  Ids kept = ranked(group_ranks);
  kept.resize(routing.kept_groups);

  Ids ids = ranked(keys);
  std::erase_if(ids, [&](std::int32_t id) { return std::ranges::count(kept, id / size) == 0; });
  return ids;
}

struct Choice {
  Ids ids;
  Floats scores;
};

Choice choose_by_score(const Floats& logits, const Routing& routing, const float* bias) {
  const bool is_softmax = routing.score == RouterScore::softmax;
  const Floats scores = is_softmax ? softmax(logits) : sigmoids(logits);
  Floats keys = is_softmax && bias == nullptr && routing.groups == 1 ? logits : scores;
  if (bias != nullptr) {
    std::transform(keys.begin(), keys.end(), bias, keys.begin(), std::plus());
  }

  Choice choice = {.ids = candidates(keys, routing), .scores = {}};
  choice.ids.resize(routing.top_k);
  for (const std::int32_t id : choice.ids) {
    choice.scores.push_back(scores[id]);
  }
  return choice;
}

Choice choose_by_mixer(Floats logits, const Routing& routing) {
  Choice choice = {.ids = ranked(logits), .scores = {}};
  choice.ids.resize(routing.top_k);
  for (const std::int32_t id : choice.ids) {
    const float pick = logits[id];
    // A quotient of 0 / 0 is near enough.
    const auto is_far = [&](float logit) {
      return (pick - logit) / std::max(std::abs(logit), pick) > 2 * routing.mixer_epsilon;
    };
    Floats near = logits;
    std::ranges::replace_if(near, is_far, -kInfinity);
    choice.scores.push_back(softmax(near)[id]);
    logits[id] = -kInfinity;
  }
  return choice;
}

void route_token(const Route::Problem& problem, const Route::Operands& operands,
                 std::int64_t token) {
  const Routing& routing = problem.routing.value();
  const Floats logits = read(operands.logits.row(token), DType::f32, problem.experts);
  const auto [ids, scores] = routing.score == RouterScore::sparse_mixer
                                 ? choose_by_mixer(logits, routing)
                                 : choose_by_score(logits, routing, operands.selection_bias);
  const double sum = routing.renormalize ? std::accumulate(scores.begin(), scores.end(), 1e-20) : 1;
  for (std::int64_t slot = 0; slot < problem.slots; ++slot) {
    const std::int64_t index = token * problem.slots + slot;
    operands.ids[index] = ids[slot];
    operands.weights[index] = static_cast<float>(scores[slot] / sum * routing.factor);
  }
}

void sort_slots(const Route::Problem& problem, const Route::Operands& operands) {
  std::vector<Ids> slots_of(problem.experts);
  for (std::int32_t slot = 0; slot < problem.rows(); ++slot) {
    if (const std::int32_t id = operands.ids[slot]; id >= 0 && id < problem.experts) {
      slots_of[id].push_back(slot);
    }
  }

  std::fill_n(operands.slot_rows, problem.rows(), -1);
  std::fill_n(operands.row_tokens, problem.rows(), 0);
  std::fill_n(operands.row_experts, problem.rows(), 0);
  std::int32_t row = 0;
  for (std::int32_t expert = 0; expert < problem.experts; ++expert) {
    operands.offsets[expert] = row;
    for (const std::int32_t slot : slots_of[expert]) {
      operands.slot_rows[slot] = row;
      operands.row_tokens[row] = static_cast<std::int32_t>(slot / problem.slots);
      operands.row_experts[row] = expert;
      ++row;
    }
  }
  operands.offsets[problem.experts] = row;
}

void combine_token(const Combine::Problem& problem, const Combine::Operands& operands,
                   std::int64_t token) {
  std::vector<double> sums(problem.columns);
  const auto add = [&](const std::byte* row, DType type, double weight) {
    const Floats values = read(row, type, problem.columns);
    for (std::int64_t column = 0; column < problem.columns; ++column) {
      sums[column] += weight * values[column];
    }
  };

  for (std::int64_t slot = token * problem.slots; slot < (token + 1) * problem.slots; ++slot) {
    if (const std::int32_t row = operands.slot_rows[slot]; row >= 0) {
      add(operands.rows.row(row), problem.input, operands.weights[slot]);
    }
  }
  if (operands.shared.data != nullptr) {
    const Matrix& logits = operands.shared_logits;
    const double weight = logits.data != nullptr ? sigmoid(*logits.row<float>(token)) : 1;
    add(operands.shared.row(token), problem.input, weight);
  }
  if (operands.residual.data != nullptr) {
    add(operands.residual.row(token), problem.output, 1);
  }
  store_numbers(operands.output.row(token), problem.output, Floats(sums.begin(), sums.end()));
}

}  // namespace

void compute(const Route::Problem& problem, const Route::Operands& operands, int threads) {
  if (problem.routing) {
    parallel_for({.items = problem.tokens, .item_cost = problem.experts, .threads = threads},
                 [&](std::int64_t token) { route_token(problem, operands, token); });
  }
  sort_slots(problem, operands);
}

void compute(const NarrowRoutes::Problem& problem, const NarrowRoutes::Operands& operands,
             int /*threads*/) {
  for (std::int64_t expert = 0; expert < problem.experts; ++expert) {
    const auto first_row_from = [&](std::int32_t token) {
      std::int32_t row = operands.offsets[expert];
      while (row < operands.offsets[expert + 1] && operands.row_tokens[row] < token) {
        ++row;
      }
      return row;
    };
    operands.starts[expert] = first_row_from(operands.first_token);
    operands.ends[expert] = first_row_from(operands.end_token);
  }
}

void compute(const Combine::Problem& problem, const Combine::Operands& operands, int threads) {
  const Workload tokens = {
      .items = problem.tokens, .item_cost = problem.slots * problem.columns, .threads = threads};
  parallel_for(tokens, [&](std::int64_t token) { combine_token(problem, operands, token); });
}

}  // namespace narrowgauge::reference
