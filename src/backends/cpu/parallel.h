#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "core/arithmetic.h"
#include "core/crew.h"

// Loops over independent tasks. A task is told its thread only so that it can find its scratch: how
// work is cut into sums never depends on the number of threads, so neither do results. Bodies must
// not throw.
//
// The team always has its full size, because OpenMP ends and restarts threads when that changes.
namespace narrowgauge::cpu {

/// Hands out 0, 1, 2 and so on. Its cache line is its own, as it goes from core to core.
class alignas(128) Tickets {
 public:
  [[nodiscard]] std::int64_t take() { return next_++; }

 private:
  std::atomic<std::int64_t> next_ = 0;
};

/// Calls `body(task, thread)`, handing out one task at a time, in order.
template <class Body>
void parallel_for(int threads, std::int64_t tasks, const Body& body) {
  if (threads == 1 || tasks == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) {
      body(task, 0);
    }
    return;
  }
  Tickets tickets;
  const auto job = [&](int thread) {
    for (std::int64_t task = tickets.take(); task < tasks; task = tickets.take()) {
      body(task, thread);
    }
  };
  share_job(threads, std::cref(job));
}

/// Calls `body(first task, end task, thread)`. Each thread takes long runs of consecutive tasks,
/// which keeps its reads sequential; the runs shrink toward the end, so that the threads finish
/// together.
template <class Body>
void parallel_runs(int threads, std::int64_t tasks, const Body& body) {
  if (threads == 1 || tasks <= 1) {
    body(0, tasks, 0);
    return;
  }
  Tickets tickets;
  const auto job = [&](int thread) {
    std::int64_t ticket = tickets.take();
    for (std::int64_t run = 0, first = 0; first < tasks; ++run) {
      // Half of a fair share, so that a thread which is slowed down holds up no other.
      const std::int64_t end = first + ceil_div(tasks - first, std::int64_t{2} * threads);
      if (run == ticket) {
        body(first, end, thread);
        ticket = tickets.take();
      }
      first = end;
    }
  };
  share_job(threads, std::cref(job));
}

/// Calls `body(task)`, in such runs.
template <class Body>
void parallel_stream(int threads, std::int64_t tasks, const Body& body) {
  parallel_runs(threads, tasks, [&](std::int64_t first, std::int64_t end, int /*thread*/) {
    for (std::int64_t task = first; task < end; ++task) {
      body(task);
    }
  });
}

/// Items of light work, in batches that are each worth a thread's attention.
class Batches {
 public:
  Batches(int threads, std::int64_t items, std::int64_t item_elements)
      : threads_(threads), items_(items), batch_items_(ceil_div(kBatchElements, item_elements)) {}

  /// How many items can be in progress at once.
  [[nodiscard]] std::int64_t slots() const { return std::min<std::int64_t>(threads_, count()); }

  /// Calls `body(item, slot)`.
  template <class Body>
  void run(const Body& body) const {
    parallel_for(threads_, count(), [&](std::int64_t batch, int thread) {
      const std::int64_t slot = count() <= threads_ ? batch : thread;
      const std::int64_t end = std::min(items_, (batch + 1) * batch_items_);
      for (std::int64_t item = batch * batch_items_; item < end; ++item) {
        body(item, slot);
      }
    });
  }

 private:
  static constexpr std::int64_t kBatchElements = 16384;

  [[nodiscard]] std::int64_t count() const { return ceil_div(items_, batch_items_); }

  int threads_;
  std::int64_t items_;
  std::int64_t batch_items_;
};

}  // namespace narrowgauge::cpu
