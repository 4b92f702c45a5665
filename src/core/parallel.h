#pragma once

#include <cstdint>
#include <functional>

namespace narrowgauge {

/// OpenMP ends the process if it cannot start a thread, so an absurd count is refused first.
constexpr int kMaxThreads = 1024;

/// Sets the calling thread's OpenMP team size while it lives; 0 leaves it alone.
class ScopedThreads {
 public:
  explicit ScopedThreads(int threads);
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads();

 private:
  int previous_;
};

struct Workload {
  std::int64_t items = 0;
  /// About how many elements one item touches. Small jobs stay on the calling thread.
  std::int64_t item_cost = 1;
  /// 0 takes OpenMP's default.
  int threads = 0;
};

/// Calls `body(item)` for each item, in parallel. If some throw, the lowest item's exception
/// reaches the caller. Unlike the loops of kernels, it may allocate.
void parallel_for(const Workload& workload, const std::function<void(std::int64_t)>& body);

}  // namespace narrowgauge
