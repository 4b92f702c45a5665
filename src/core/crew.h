#pragma once

#include <functional>

// How a loop gets its threads. Each of OpenMP's regions costs two barriers, for which every thread
// must turn up. A series of short loops therefore shares one region, whose other threads wait for
// jobs as a crew.
namespace narrowgauge {

/// Takes tasks until none is left, so it may be called late, twice, or by few threads. It must not
/// throw.
using Job = std::function<void(int thread)>;

/// Calls `work` on this thread, with a crew for the jobs that it shares among so many threads.
void with_crew(int threads, const std::function<void()>& work);

/// Calls `job(0)` on this thread and `job(thread)` on the others, and returns when all calls have.
void share_job(int threads, const Job& job);

}  // namespace narrowgauge
