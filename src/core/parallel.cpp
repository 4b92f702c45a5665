#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace narrowgauge {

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
