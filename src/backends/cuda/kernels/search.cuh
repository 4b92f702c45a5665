#pragma once

#include "integers.h"

namespace narrowgauge::device {

/// The first index from `first` on at which ascending `values` reach `bound`, or else `end`.
__device__ inline int first_at_least(const i32* values, int first, int end, int bound) {
  while (first < end) {
    const int middle = first + (end - first) / 2;
    if (values[middle] < bound) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

}  // namespace narrowgauge::device
