#include "core/crew.h"

#include <hwy/cache_control.h>
#include <omp.h>

#include <atomic>
#include <cstdint>
#include <exception>

namespace narrowgauge {
namespace {

/// A number that threads wait on, alone in the two cache lines that a core fetches together.
class alignas(128) Signal {
 public:
  void add(int step) {
    value_ += step;
    value_.notify_all();
  }

  [[nodiscard]] std::uint32_t value() const { return value_; }

  /// Returns the new value. It spins for about 0.1 ms, and then gives up its core.
  std::uint32_t wait_while(std::uint32_t value) const {
    constexpr int kSpins = 4096;
    for (int spin = 0; spin < kSpins; ++spin) {
      if (const std::uint32_t found = value_; found != value) {
        return found;
      }
      hwy::Pause();
    }
    value_.wait(value);
    return value_;
  }

 private:
  std::atomic<std::uint32_t> value_ = 0;
};

/// Thread 0 leads, and waits only for the helpers that have taken up its job.
class Crew {
 public:
  explicit Crew(int threads) : threads_(threads) {}

  [[nodiscard]] int threads() const { return threads_; }

  void share(const Job& job) noexcept {
    job_ = &job;
    round_.add(1);
    job(0);
    // A helper that turns busy after this finds no job.
    job_ = nullptr;
    for (auto busy = busy_.value(); busy != 0;) {
      busy = busy_.wait_while(busy);
    }
  }

  void dismiss() {
    is_dismissed_ = true;
    round_.add(1);
  }

  void help(int thread) {
    for (auto round = round_.wait_while(0); !is_dismissed_; round = round_.wait_while(round)) {
      busy_.add(1);
      if (const Job* job = job_) {
        (*job)(thread);
      }
      busy_.add(-1);
    }
  }

 private:
  int threads_;
  std::atomic<const Job*> job_ = nullptr;
  std::atomic<bool> is_dismissed_ = false;
  Signal round_;
  Signal busy_;
};

/// The one that this thread leads, while that has no job.
Crew*& idle_crew() {
  thread_local Crew* crew = nullptr;
  return crew;
}

}  // namespace

void with_crew(int threads, const std::function<void()>& work) {
  if (threads == 1 || idle_crew() != nullptr) {
    work();
    return;
  }
  Crew crew(threads);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  if (const int thread = omp_get_thread_num(); thread != 0) {
    crew.help(thread);
  } else {
    idle_crew() = &crew;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    idle_crew() = nullptr;
    crew.dismiss();
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void share_job(int threads, const Job& job) {
  if (Crew* crew = idle_crew(); crew != nullptr && crew->threads() == threads) {
    idle_crew() = nullptr;
    crew->share(job);
    idle_crew() = crew;
    return;
  }
#pragma omp parallel num_threads(threads)
  job(omp_get_thread_num());
}

}  // namespace narrowgauge
