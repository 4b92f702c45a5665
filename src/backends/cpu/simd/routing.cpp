#include <numeric>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/router.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// Threads share the tokens. The sort is by counting, and too brief to share.
class CountedRoutes final : public Kernel<Route> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.route"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    if (problem.routing) {
      const TokenRouter router(*problem.routing, problem.experts, operands.selection_bias);
      const Batches tokens(execution.hardware.processors, problem.tokens,
                           problem.experts * problem.slots);
      tokens.run([&](std::int64_t token, std::int64_t /*slot*/) {
        const std::int64_t first = token * problem.slots;
        router.route(operands.logits.row(token), operands.ids + first, operands.weights + first);
      });
    }
    sort_slots(problem, operands);
  }

 private:
  static void sort_slots(const Problem& problem, const Operands& operands) {
    const auto is_used = [&](std::int32_t id) { return id >= 0 && id < problem.experts; };
    const std::span offsets(operands.offsets, problem.experts + 1);
    std::ranges::fill(offsets, 0);
    for (const std::int32_t id : std::span(operands.ids, problem.rows())) {
      if (is_used(id)) {
        ++offsets[id];
      }
    }

    // Each expert's rows are handed out from the last down, which leaves its offset at the first.
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    const auto slots = static_cast<std::int32_t>(problem.slots);
    for (auto slot = static_cast<std::int32_t>(problem.rows() - 1); slot >= 0; --slot) {
      const std::int32_t id = operands.ids[slot];
      const std::int32_t row = is_used(id) ? --offsets[id] : -1;
      operands.slot_rows[slot] = row;
      if (row >= 0) {
        operands.row_tokens[row] = slot / slots;
        operands.row_experts[row] = id;
      }
    }
    std::fill(operands.row_tokens + offsets.back(), operands.row_tokens + problem.rows(), 0);
    std::fill(operands.row_experts + offsets.back(), operands.row_experts + problem.rows(), 0);
  }
};

class SearchedRanges final : public Kernel<NarrowRoutes> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.narrow_routes"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& /*execution*/) const override {
    const std::int32_t* tokens = operands.row_tokens;
    for (std::int64_t expert = 0; expert < problem.experts; ++expert) {
      const std::span rows(tokens + operands.offsets[expert],
                           tokens + operands.offsets[expert + 1]);
      const auto first_row_from = [&](std::int32_t token) {
        const auto skipped = std::ranges::lower_bound(rows, token) - rows.begin();
        return operands.offsets[expert] + static_cast<std::int32_t>(skipped);
      };
      operands.starts[expert] = first_row_from(operands.first_token);
      operands.ends[expert] = first_row_from(operands.end_token);
    }
  }
};

}  // namespace

const Kernel<Route>& route() {
  static const CountedRoutes kernel;
  return kernel;
}

const Kernel<NarrowRoutes>& narrow_routes() {
  static const SearchedRanges kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
