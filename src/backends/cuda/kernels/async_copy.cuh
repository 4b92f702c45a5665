#pragma once

#include "memory.cuh"

// Copies from global to shared memory that run in the background, in groups that finish in order.
namespace narrowgauge::device {

/// Copies 16 aligned bytes.
__device__ inline void copy_async(u32 destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}

/// Copies 16 aligned bytes or, unless `wanted`, writes zeros and reads nothing.
__device__ inline void copy_or_zero_async(u32 destination, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void copy_word_async(u32 destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source)
               : "memory");
}

__device__ inline void copy_word_or_zero_async(u32 destination, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(wanted ? 4 : 0)
               : "memory");
}

__device__ inline void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Makes a group of this thread's copies since the last group, even if there are none.
__device__ inline void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all but the newest `kPending` of this thread's groups.
template <int kPending>
__device__ inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrowgauge::device
