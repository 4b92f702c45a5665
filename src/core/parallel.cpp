#include "core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace narrowgauge {
namespace {

/// A forked child inherits OpenMP's record of its threads but not the threads, and would wait for
/// them for ever. Once they are ended, parent and child each start their own when next needed.
void end_idle_threads() {
  omp_pause_resource_all(omp_pause_soft);
}

[[maybe_unused]] const int kForkHandler = pthread_atfork(end_idle_threads, nullptr, nullptr);

}  // namespace

ScopedThreads::ScopedThreads(int threads) : previous_(omp_get_max_threads()) {
  omp_set_num_threads(threads > 0 ? threads : previous_);
}

ScopedThreads::~ScopedThreads() {
  omp_set_num_threads(previous_);
}

void parallel_for(const Workload& workload, const std::function<void(std::int64_t)>& body) {
  constexpr std::int64_t kChunkCost = std::int64_t{1} << 18;
  const std::int64_t chunk = 1 + kChunkCost / std::max<std::int64_t>(workload.item_cost, 1);
  const int threads = workload.threads > 0 ? workload.threads : omp_get_max_threads();

  std::atomic<std::int64_t> first_failed = workload.items;
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic, chunk) num_threads(threads) if (workload.items > chunk)
  for (std::int64_t item = 0; item < workload.items; ++item) {
    try {
      if (item < first_failed) {
        body(item);
      }
    } catch (...) {
#pragma omp critical(narrowgauge_parallel_failure)
      if (item < first_failed) {
        first_failed = item;
        failure = std::current_exception();
      }
    }
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace narrowgauge
