#include "model/step_replays.h"

#include <algorithm>

namespace narrowgauge {

void StepReplays::run(Context& context, const Form& form, const std::function<void()>& work) {
  Entry& entry = entry_of(form);
  if (entry.replay) {
    entry.replay(context.impl().stream());
  } else if (++entry.runs == 2) {
    // Not at once, because a prompt's form seldom comes again.
    entry.replay = context.impl().runtime().record(work);
  } else {
    work();
  }
}

StepReplays::Entry& StepReplays::entry_of(const Form& form) {
  // Speculation goes to and fro among a few.
  constexpr std::size_t kMaxForms = 8;
  if (const auto found = std::ranges::find(recent_, form, &Entry::form); found != recent_.end()) {
    return *found;
  }
  if (recent_.size() == kMaxForms) {
    recent_.pop_back();
  }
  return recent_.emplace_front(Entry{.form = form});
}

}  // namespace narrowgauge
