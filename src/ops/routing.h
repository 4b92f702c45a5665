#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "narrowgauge/moe_options.h"

// A token has a few slots, each naming an expert. A slot that is in use gets a row. Rows are sorted
// by expert, then by token, then by slot. Only the device knows how many each expert has.
namespace narrowgauge {

constexpr std::int64_t kMaxExperts = 1024;

/// Expert e has the rows from `starts[e]` up to `ends[e]`. Both ascend, and ranges do not overlap.
struct ExpertRanges {
  const std::int32_t* starts = nullptr;
  const std::int32_t* ends = nullptr;
};

/// Whether `Route` ranks the experts by their logits, and not by their scores.
[[nodiscard]] inline bool ranks_logits(const Routing& routing, bool has_selection_bias) {
  const bool is_plain_softmax =
      routing.score == RouterScore::softmax && routing.groups == 1 && !has_selection_bias;
  return is_plain_softmax || routing.score == RouterScore::sparse_mixer;
}

/// Chooses each token's experts, unless the caller has, and sorts the slots into rows.
///
/// All arithmetic is fp32. A softmax without a selection bias or groups is ranked by its logits,
/// since scores can underflow to ties. In every ranking NaN counts as -infinity, and dropped groups
/// come after everything else, so a token's ids are distinct and in range whatever its logits.
/// Slots are in the order of choice.
struct Route {
  static constexpr std::string_view kName = "route";

  struct Problem {
    /// `rows()` is below 2^31.
    std::int64_t tokens = 0;
    std::int64_t experts = 1;
    /// With a routing, its `top_k`.
    std::int64_t slots = 1;
    /// Valid for the experts. Without it `Operands::ids` is read: a token may name an expert more
    /// than once, and a slot whose id is negative or too large is unused.
    std::optional<Routing> routing = {};

    [[nodiscard]] std::int64_t rows() const { return tokens * slots; }
    [[nodiscard]] bool empty() const { return rows() == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// With a routing: fp32 `[tokens, experts]`.
    Matrix logits = {};
    /// `[experts]`, or null. It is added to scores to rank experts and groups, not to weights.
    const float* selection_bias = nullptr;
    /// Both `[tokens, slots]`, and written only with a routing.
    std::int32_t* ids = nullptr;
    float* weights = nullptr;
    /// `[tokens, slots]`: the row of each slot, or -1.
    std::int32_t* slot_rows = nullptr;
    /// `[experts + 1]`: each expert's first row, and then the number of rows in use.
    std::int32_t* offsets = nullptr;
    /// Both `[rows()]`, and 0 past the rows in use.
    std::int32_t* row_tokens = nullptr;
    std::int32_t* row_experts = nullptr;

    [[nodiscard]] ExpertRanges ranges() const { return {.starts = offsets, .ends = offsets + 1}; }
  };
};

/// Finds each expert's rows that belong to a run of adjacent tokens, such as one request's.
struct NarrowRoutes {
  static constexpr std::string_view kName = "narrow_routes";

  struct Problem {
    std::int64_t experts = 1;

    [[nodiscard]] bool empty() const { return experts == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// As `Route` wrote them.
    const std::int32_t* offsets = nullptr;
    const std::int32_t* row_tokens = nullptr;
    std::int32_t first_token = 0;
    std::int32_t end_token = 0;
    /// Both `[experts]`: an `ExpertRanges`.
    std::int32_t* starts = nullptr;
    std::int32_t* ends = nullptr;
  };
};

/// Gives each token the weighted sum of its slots' rows. In fp32, and rounded once, it adds them in
/// the order of the slots, then the shared expert's row, then the residual. The weight of an unused
/// slot has no effect, even if it is NaN.
struct Combine {
  static constexpr std::string_view kName = "combine";

  struct Problem {
    std::int64_t tokens = 0;
    std::int64_t slots = 1;
    std::int64_t columns = 0;
    /// The float type of `rows` and `shared`.
    DType input = DType::f32;
    /// The float type of `output` and `residual`.
    DType output = DType::f32;

    [[nodiscard]] bool empty() const { return tokens == 0 || columns == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    /// `[tokens x slots, columns]`, aligned to 16 bytes, like `shared`.
    Matrix rows;
    /// Both `[tokens, slots]`.
    const std::int32_t* slot_rows = nullptr;
    const float* weights = nullptr;
    /// `[tokens, columns]`; null data means none, here and below.
    Matrix shared = {};
    /// fp32 `[tokens, 1]`. The shared row is multiplied by its sigmoid.
    Matrix shared_logits = {};
    /// It may be the output. Both need only be aligned to their elements.
    Matrix residual = {};
    Matrix output;
  };
};

}  // namespace narrowgauge
