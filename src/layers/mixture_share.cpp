#include "layers/mixture_share.h"

#include "core/check.h"
#include "layers/shares.h"

namespace narrowgauge {

MixtureShare::MixtureShare(const Parallel& parallel)
    : tensor_(parallel.tensor), expert_(parallel.expert) {
  if (tensor_) {
    groups_.push_back(tensor_.get());
  }
  if (expert_ && expert_ != tensor_) {
    groups_.push_back(expert_.get());
  }
}

Interval MixtureShare::experts(std::int64_t all, std::string_view what) const {
  if (!expert_) {
    return {.count = all};
  }
  return shares_of(all, 1, expert_->ranks(), what).at(expert_->rank());
}

std::shared_ptr<Collectives> MixtureShare::routed_ranks() const {
  return tensor_ != expert_ ? tensor_ : nullptr;
}

bool MixtureShare::has_shared() const {
  return !expert_ || expert_ == tensor_ || expert_->rank() == 0;
}

std::int64_t expert_input_unit(const Scheme& scheme, bool has_act_order, bool has_static_scale) {
  // Padding decides how many products such experts take, so ranks would differ in their exchanges.
  require(!has_act_order || !scales_span_rows(scheme, has_static_scale),
          "tensor parallel: cannot split experts in scheme ", scheme.name(),
          " that have act-order too; split them by expert, or leave activations unquantized");
  return input_unit(scheme, has_act_order);
}

}  // namespace narrowgauge
