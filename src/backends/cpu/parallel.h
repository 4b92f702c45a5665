#pragma once

#include <omp.h>

#include <cstdint>

// Loops over independent tasks. A task is told its thread only so that it can find its scratch: how
// work is cut into sums never depends on the number of threads, so neither do results. Bodies must
// not throw.
//
// The team always has its full size, because OpenMP ends and restarts threads when that changes.
namespace narrowgauge::cpu {

/// Calls `body(task, thread)`, handing out one task at a time, in order.
template <class Body>
void parallel_for(int threads, std::int64_t tasks, const Body& body) {
  if (threads == 1 || tasks == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) {
      body(task, 0);
    }
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (std::int64_t task = 0; task < tasks; ++task) {
    body(task, omp_get_thread_num());
  }
}

/// Calls `body(task)`. Each thread takes long runs of consecutive tasks, which keeps its reads
/// sequential; the runs shrink toward the end, so that the threads finish together.
template <class Body>
void parallel_stream(int threads, std::int64_t tasks, const Body& body) {
  if (threads == 1 || tasks == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) {
      body(task);
    }
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (std::int64_t task = 0; task < tasks; ++task) {
    body(task);
  }
}

}  // namespace narrowgauge::cpu
