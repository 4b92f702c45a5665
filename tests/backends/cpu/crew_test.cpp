#include "core/crew.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <latch>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "backends/cpu/parallel.h"
#include "core/parallel.h"

namespace narrowgauge::test {
namespace {

constexpr int kCrewThreads = 5;

/// How often each task has run, after so many loops of either kind.
std::vector<int> task_counts(int threads, std::int64_t tasks, int loops) {
  std::vector<int> counts(tasks);
  for (int loop = 0; loop < loops; loop += 2) {
    cpu::parallel_for(threads, tasks, [&](std::int64_t task, int thread) {
      counts[task] += thread < threads ? 1 : 0;
    });
    cpu::parallel_stream(threads, tasks, [&](std::int64_t task) { ++counts[task]; });
  }
  return counts;
}

TEST(Crew, EachLoopRunsEveryTaskOnceBeforeTheNextBegins) {
  with_crew(kCrewThreads, [] {
    for (const std::int64_t tasks : {0, 1, 2, 7, 1000}) {
      EXPECT_THAT(task_counts(kCrewThreads, tasks, 200), testing::Each(200));
    }
  });
}

TEST(Crew, ALoopForFewerThreadsIsNotGivenMore) {
  with_crew(kCrewThreads, [] { EXPECT_THAT(task_counts(2, 1000, 20), testing::Each(20)); });
}

TEST(Crew, HelpersThatHaveFallenAsleepComeBack) {
  with_crew(kCrewThreads, [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    // No task ends before each has a thread.
    std::latch all_started(kCrewThreads);
    std::vector<int> threads(kCrewThreads);
    cpu::parallel_for(kCrewThreads, kCrewThreads, [&](std::int64_t task, int thread) {
      threads[task] = thread;
      all_started.arrive_and_wait();
    });
    EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  });
}

TEST(Crew, TakesALoopThatMayThrowToo) {
  with_crew(kCrewThreads, [] {
    std::latch all_started(kCrewThreads);
    const Workload workload = {
        .items = kCrewThreads, .item_cost = 1 << 30, .threads = kCrewThreads};
    const auto fail = [&](std::int64_t item) {
      all_started.arrive_and_wait();
      throw std::runtime_error(std::to_string(item));
    };
    EXPECT_THAT([&] { parallel_for(workload, fail); },
                testing::ThrowsMessage<std::runtime_error>("0"));
  });
}

TEST(Crew, AnExceptionReachesTheCallerThroughNestedCrews) {
  const auto fail = [] {
    with_crew(kCrewThreads, [] { throw std::runtime_error("in the work"); });
  };
  EXPECT_THROW(with_crew(kCrewThreads, fail), std::runtime_error);
  EXPECT_THAT(task_counts(kCrewThreads, 100, 2), testing::Each(2));
}

}  // namespace
}  // namespace narrowgauge::test
