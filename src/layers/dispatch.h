#pragma once

#include <cstdint>
#include <set>
#include <string_view>

#include "layers/context_impl.h"
#include "narrowgauge/linear.h"

// From a problem to a running kernel. Each function takes the first kernel of the back end's list
// that accepts, or the one named `forced`, and throws with the refusals if there is none.
//
// A matmul kernel that refuses a problem is asked again about `after_prologue()`; if it takes that,
// the prologue runs first, as an operation of its own. So it does, and gathers the experts' rows,
// for a kernel that prefers that.
namespace narrowgauge {

template <class Op>
void run(Context& context, const typename Op::Problem& problem,
         const typename Op::Operands& operands, std::string_view forced = {});

template <class Op>
[[nodiscard]] KernelChoice choose(const typename Op::Problem& problem, const Hardware& hardware,
                                  std::string_view forced = {});

/// `KernelChoice::stages_input`, cheaply enough for every call.
[[nodiscard]] bool stages_input(const Matmul::Problem& problem, const Hardware& hardware,
                                std::string_view forced = {});

/// Collects what a set of future calls will need, so that it can all be compiled in parallel.
class Preparation {
 public:
  /// Kernels pick their configuration by the number of rows, so each count is looked at.
  static constexpr std::int64_t kMaxRows = std::int64_t{1} << 20;

  explicit Preparation(Hardware hardware);

  template <class Op>
  void add(const typename Op::Problem& problem, std::string_view forced = {});

  void reserve(Scratch area, std::int64_t bytes);

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  [[nodiscard]] const std::set<Program>& programs() const { return programs_; }

  /// Compiles and allocates. `context` must be on the hardware that was described.
  void finish(Context& context) const;

 private:
  Hardware hardware_;
  std::set<Program> programs_;
  std::array<std::int64_t, kScratchAreas> scratch_bytes_ = {};
};

}  // namespace narrowgauge
