#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/cases.h"

namespace narrowgauge::test {

/// A matrix in device memory, inside a buffer that is otherwise NaN.
struct Placed {
  Tensor buffer;
  Matrix matrix;
  DType dtype;
  Shape shape;
};

/// Runs one kernel on one device, in memory that shows any stray access. Fresh outputs and scratch
/// hold NaN and have guard bytes after them. Inputs end with their last element, for sanitizers.
class Rig {
 public:
  explicit Rig(Device device, std::string_view kernel = {}, int threads = 0);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  [[nodiscard]] Device device() const { return context_.device(); }

  /// A copy of a host matrix, which lives as long as the rig.
  [[nodiscard]] Matrix input(const Tensor& values, Spacing spacing = Spacing::dense);

  /// The same, of a vector; null if that is empty.
  [[nodiscard]] const float* input(const std::vector<float>& values);
  [[nodiscard]] const std::int32_t* input(const std::vector<std::int32_t>& values);

  /// In the layout of the device's back end.
  [[nodiscard]] const std::byte* input(const QuantizedWeight& weight);

  /// The same, of weights of one spec, which lie `expert_bytes` apart.
  [[nodiscard]] const std::byte* input(const std::vector<QuantizedWeight>& weights);
  [[nodiscard]] std::int64_t expert_bytes(const WeightSpec& spec) const;

  [[nodiscard]] Placed output(DType dtype, const Shape& shape, Spacing spacing = Spacing::dense);

  /// An output that starts with `values`.
  [[nodiscard]] Placed output(const Tensor& values, Spacing spacing = Spacing::dense);

  /// Prepares, runs and waits. Fails the test if the run allocates, overruns memory or leaves a
  /// counter set.
  template <class Op>
  void run(const typename Op::Problem& problem, const typename Op::Operands& operands) {
    Preparation preparation(context_.impl().hardware());
    preparation.add<Op>(problem, kernel_);
    preparation.finish(context_);
    const std::size_t allocations = guards_.size();
    narrowgauge::run<Op>(context_, problem, operands, kernel_);
    check_after_run(allocations);
  }

  /// A dense host copy. Fails the test if anything around the rows was written.
  [[nodiscard]] static Tensor read(const Placed& placed);

 private:
  [[nodiscard]] std::shared_ptr<void> allocate_guarded(Device device, std::int64_t bytes);
  [[nodiscard]] std::byte* keep(const Tensor& host);
  void check_after_run(std::size_t allocations_before);

  std::string_view kernel_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> guards_;
  /// Last, because it allocates through the members above.
  Context context_;
};

}  // namespace narrowgauge::test
