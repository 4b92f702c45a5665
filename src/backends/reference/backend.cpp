#include "ops/backend.h"

#include <omp.h>

#include <array>
#include <type_traits>

#include "backends/reference/kernels.h"
#include "backends/reference/layout.h"
#include "ops/host_runtime.h"

namespace narrowgauge::reference {
namespace {

template <class Op>
class PlainLoops final : public Kernel<Op> {
 public:
  using typename Kernel<Op>::Problem;
  using typename Kernel<Op>::Operands;

  [[nodiscard]] std::string_view name() const override { return "reference.loops"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if constexpr (std::is_same_v<Op, Matmul>) {
      if (problem.has_prologue()) {
        return "runs the prologue as an operation of its own";
      }
    }
    return std::nullopt;
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    compute(problem, operands, execution.hardware.processors);
  }
};

template <class Op>
KernelList<Op> only_kernel() {
  static const PlainLoops<Op> kernel;
  static const std::array<const Kernel<Op>*, 1> list = {&kernel};
  return list;
}

Runtime& runtime(int /*index*/) {
  static HostRuntime runtime(
      {.kind = Device::Kind::reference, .name = "reference", .processors = omp_get_max_threads()});
  return runtime;
}

}  // namespace

const Backend& backend() {
  static const PlainLayout layout;
  static const Backend backend = {
      .runtime = runtime,
      .layout = layout,
      .kernel_lists = {only_kernel<Prologue>(), only_kernel<Matmul>(), only_kernel<CacheAppend>(),
                       only_kernel<Attend>(), only_kernel<Embedding>(), only_kernel<Sampling>(),
                       only_kernel<BlockQuantize>(), only_kernel<BlockDequantize>(),
                       only_kernel<GroupNorm>(), only_kernel<CacheMove>(), only_kernel<Route>(),
                       only_kernel<NarrowRoutes>(), only_kernel<Combine>(),
                       only_kernel<MeasureColumns>(), only_kernel<AddProducts>(),
                       only_kernel<GatherSymmetric>(), only_kernel<FactorRows>(),
                       only_kernel<ScoreRounding>(), only_kernel<RoundInputs>()}};
  return backend;
}

}  // namespace narrowgauge::reference
