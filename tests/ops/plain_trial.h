#pragma once

#include "ops/trial.h"

namespace narrowgauge::test {

/// Runs the reference when it is first asked for its results.
template <class Op>
class PlainTrial : public Trial {
 public:
  explicit PlainTrial(const PlainCase<Op>& entry)
      : problem_(entry.problem), spacing_(entry.spacing) {}

 protected:
  [[nodiscard]] const Outputs& expected() const {
    if (expected_.empty()) {
      Rig rig(Device::reference());
      expected_ = run(rig);
    }
    return expected_;
  }

  typename Op::Problem problem_;
  Spacing spacing_;

 private:
  mutable Outputs expected_;
};

}  // namespace narrowgauge::test
