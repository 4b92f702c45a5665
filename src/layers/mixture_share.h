#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "layers/input_split.h"

namespace narrowgauge {

/// What one rank has of a mixture of experts. Every rank routes all the tokens.
class MixtureShare {
 public:
  /// All of it.
  MixtureShare() = default;
  explicit MixtureShare(const Parallel& parallel);

  /// `what` begins the message if there are too few.
  [[nodiscard]] Interval experts(std::int64_t all, std::string_view what) const;
  [[nodiscard]] bool lacks_experts() const { return expert_ && expert_->ranks() > 1; }

  /// Among which each routed expert's width is split, and the shared expert's. Null if it is not.
  [[nodiscard]] std::shared_ptr<Collectives> routed_ranks() const;
  [[nodiscard]] const std::shared_ptr<Collectives>& shared_ranks() const { return tensor_; }

  [[nodiscard]] bool has_shared() const;

  /// Over which the ranks' mixtures are added up, one after another.
  [[nodiscard]] const std::vector<Collectives*>& groups() const { return groups_; }

 private:
  std::shared_ptr<Collectives> tensor_;
  std::shared_ptr<Collectives> expert_;
  std::vector<Collectives*> groups_;
};

/// `input_unit` of an expert's last product. Throws if its inputs cannot be split at all.
[[nodiscard]] std::int64_t expert_input_unit(const Scheme& scheme, bool has_act_order,
                                             bool has_static_scale);

}  // namespace narrowgauge
