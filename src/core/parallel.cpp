#include "core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "core/crew.h"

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

  std::atomic<std::int64_t> untaken = 0;
  std::atomic<std::int64_t> first_failed = workload.items;
  std::exception_ptr failure;
  std::mutex failure_mutex;
  const auto try_item = [&](std::int64_t item) {
    try {
      body(item);
    } catch (...) {
      const std::scoped_lock lock(failure_mutex);
      if (item < first_failed) {
        first_failed = item;
        failure = std::current_exception();
      }
    }
  };
  const auto job = [&](int /*thread*/) {
    for (std::int64_t first = 0; (first = untaken.fetch_add(chunk)) < first_failed;) {
      for (std::int64_t item = first; item < first + chunk && item < first_failed; ++item) {
        try_item(item);
      }
    }
  };
  if (workload.items > chunk) {
    share_job(threads, std::cref(job));
  } else {
    job(0);
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace narrowgauge
