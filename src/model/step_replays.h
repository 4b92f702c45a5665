#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>

#include "layers/context_impl.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// Lets a step that has the form of a recent one reach the device in one call. It serves one model,
/// one cache and one context, and must not outlive them.
class StepReplays {
 public:
  /// All that a pass's launches follow from. The rest they read from tables on the device.
  struct Form {
    BatchShape shape;
    const std::byte* hidden = nullptr;
    const std::byte* logits = nullptr;
    std::int64_t logit_rows = 0;

    bool operator==(const Form&) const = default;
  };

  /// Has the effect of `work()`.
  void run(Context& context, const Form& form, const std::function<void()>& work);

 private:
  struct Entry {
    Form form;
    std::int64_t runs = 0;
    Runtime::Replay replay = nullptr;
  };

  Entry& entry_of(const Form& form);

  /// The newest first.
  std::deque<Entry> recent_;
};

}  // namespace narrowgauge
