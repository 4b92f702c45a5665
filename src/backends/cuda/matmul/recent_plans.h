#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>

#include "backends/cuda/gpu.h"
#include "ops/matmul.h"

namespace narrowgauge::cuda {

/// The plans that one thread's latest problems got. A model's layers repeat a few problems, and
/// planning one and finding its kernel costs the host a microsecond or two. All contexts of a
/// device have the same hardware.
template <class Plan>
class RecentPlans {
 public:
  struct Entry {
    Matmul::Problem problem;
    Device device;
    Plan plan;
    const LoadedKernel* kernel = nullptr;
  };

  /// It stays valid until the next call.
  template <class MakePlan>
  [[nodiscard]] const Entry& find(const Matmul::Problem& problem, Device device,
                                  const MakePlan& make_plan) {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.problem == problem && entry.device == device;
    });
    if (found != entries_.end()) {
      return *found;
    }
    const Plan plan = make_plan();
    const LoadedKernel& kernel = Gpu::at(device.index).kernel(program_of(problem, plan));
    if (entries_.size() == kMaxEntries) {
      entries_.pop_back();
    }
    return entries_.emplace_front(Entry{problem, device, plan, &kernel});
  }

 private:
  static constexpr std::size_t kMaxEntries = 16;

  /// The newest first. Under ever new sizes even a common one falls out, which costs one planning.
  std::deque<Entry> entries_;
};

}  // namespace narrowgauge::cuda
