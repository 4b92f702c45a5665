#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "formats/weight_part.h"
#include "narrowgauge/heads.h"

// Which part of a layer each rank has. Results have an entry for each rank, and none is empty. The
// functions throw if that cannot be; `what` begins the message.
namespace narrowgauge {

/// As even as whole units allow, the larger first. The last unit may be short.
[[nodiscard]] std::vector<Interval> shares_of(std::int64_t extent, std::int64_t unit,
                                              std::int64_t ranks, std::string_view what);

struct HeadShare {
  Interval query;
  Interval key_value;

  /// `whole`, with these numbers of heads.
  [[nodiscard]] Heads of(Heads whole) const;
};

/// A rank has key-value heads with all their query heads. If there are fewer of those than ranks,
/// several ranks have the same one, and share out its query heads.
[[nodiscard]] std::vector<HeadShare> head_shares(const Heads& heads, std::int64_t ranks,
                                                 std::string_view what);

/// The inputs that a rank must have together, to quantize them as one process does.
[[nodiscard]] std::int64_t activation_unit(const Scheme& scheme);

/// The inputs that it should have together, so that groups of weights stay whole too. Under
/// act-order none can.
[[nodiscard]] std::int64_t input_unit(const Scheme& scheme, bool has_act_order);

/// Of an MLP's inner features, given the `input_unit` of its last product.
[[nodiscard]] std::vector<Interval> inner_shares(std::int64_t features, std::int64_t unit,
                                                 std::int64_t ranks, std::string_view what);

}  // namespace narrowgauge
