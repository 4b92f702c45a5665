#pragma once

#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {

/// A kernel that is one launch of one program.
template <class Op>
class SingleLaunch : public Kernel<Op> {
 public:
  using typename Kernel<Op>::Problem;

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const final {
    return {program(problem)};
  }

 protected:
  [[nodiscard]] virtual Program program(const Problem& problem) const = 0;
};

}  // namespace narrowgauge::cuda
