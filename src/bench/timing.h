#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "narrowgauge/context.h"

// How every benchmark is timed: calls back to back, on operands that have left the caches.
namespace narrowgauge::bench {

/// Throws, naming `what`, if a matrix is empty or too large to make up.
void check_size(std::string_view what, std::int64_t rows, std::int64_t columns);

/// Its rows are padded, so that each starts on a 16-byte boundary.
[[nodiscard]] Tensor random_input(std::int64_t rows, std::int64_t columns, DType dtype,
                                  Device device);

/// Writes to all of a new tensor. On the host, its pages would otherwise be mapped while a call is
/// timed, and those that are only read would all be the one page of zeros.
Tensor touched(Context& context, Tensor tensor);

/// How many copies of an operand to rotate through, so that none is still cached on its next turn.
[[nodiscard]] std::int64_t cold_copies(std::int64_t bytes, Device device);

/// Copies of an operand, handed out in turn.
template <class T>
class Ring {
 public:
  /// `copy` makes another from the first.
  Ring(T first, std::int64_t count, const std::function<T(const T&)>& copy) {
    copies_.push_back(std::move(first));
    while (size() < count) {
      copies_.push_back(copy(copies_.front()));
    }
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(copies_); }
  [[nodiscard]] const T& front() const { return copies_.front(); }
  [[nodiscard]] const T& next() { return copies_[turn_++ % copies_.size()]; }

 private:
  std::vector<T> copies_;
  std::size_t turn_ = 0;
};

/// The median time of a warmed-up `call`, which takes the next of `copies` operands each time.
[[nodiscard]] double seconds_per_call(Context& context, std::int64_t copies,
                                      const std::function<void()>& call);

/// The time of a kernel that only reads so many bytes: the floor of anything that needs them all.
[[nodiscard]] double read_seconds(Context& context, std::int64_t bytes);

}  // namespace narrowgauge::bench
