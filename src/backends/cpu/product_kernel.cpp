#include "backends/cpu/product_kernel.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "backends/cpu/parallel.h"

namespace narrowgauge::cpu {
namespace {

/// A share's place among all.
struct Entry {
  std::int64_t expert = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  /// Among the staged rows.
  std::int64_t first_staged = 0;
  std::int64_t first_task = 0;
  std::int64_t tasks = 0;
};

/// The scratch holds the entries, each thread's workspace, and then the staged rows.
struct ScratchLayout {
  ScratchLayout(const Matmul::Problem& problem, const ProductLoop& loop, int threads) {
    constexpr std::int64_t kAlignment = 256;
    const ProductLoop::Needs needs = loop.needs(problem);
    const std::int64_t entries = std::max<std::int64_t>(problem.rows.experts, 1);
    bytes_per_row = needs.bytes_per_row;
    bytes_per_thread = needs.bytes_per_thread;
    workspaces_at = round_up(entries * std::int64_t{sizeof(Entry)}, kAlignment);
    rows_at = workspaces_at + threads * bytes_per_thread;
    bytes = rows_at + problem.rows.count * bytes_per_row;
    // A run of tasks keeps an expert's rows in one core's cache.
    streams = needs.streams || problem.rows.experts != 0;
  }

  std::int64_t bytes_per_row;
  std::int64_t bytes_per_thread;
  std::int64_t workspaces_at;
  std::int64_t rows_at;
  std::int64_t bytes;
  bool streams;
};

/// The shares of one call, from the smallest up. Threads take shrinking runs of tasks, and in that
/// order no run is more than a fair part of the work that is left.
class Schedule {
 public:
  Schedule(const Matmul::Problem& problem, const Matmul::Operands& operands,
           const ProductLoop& loop, const Execution& execution)
      : problem_(problem),
        operands_(operands),
        loop_(loop),
        panels_(problem.weight),
        threads_(execution.hardware.processors),
        scratch_(execution.scratch),
        counters_(execution.counters),
        layout_(problem, loop, threads_) {
    list_shares();
    place_shares();
  }

  void stage() const {
    // Waking the threads takes longer than staging so many elements.
    constexpr std::int64_t kFewElements = 8192;
    const int threads = staged_rows_ * problem_.weight.k <= kFewElements ? 1 : threads_;
    parallel_stream(threads, staged_rows_, [&](std::int64_t row) {
      const Entry& entry = entry_with(row, &Entry::first_staged);
      loop_.stage(share_of(entry), row - entry.first_staged);
    });
  }

  void multiply() const {
    if (layout_.streams) {
      parallel_runs(threads_, tasks_, [&](std::int64_t first, std::int64_t end, int thread) {
        run_tasks(first, end, thread);
      });
    } else {
      parallel_for(threads_, tasks_,
                   [&](std::int64_t task, int thread) { run_tasks(task, task + 1, thread); });
    }
  }

 private:
  void run_tasks(std::int64_t task, std::int64_t end, int thread) const {
    std::byte* workspace = scratch_ + layout_.workspaces_at + thread * layout_.bytes_per_thread;
    while (task < end) {
      const Entry& entry = entry_with(task, &Entry::first_task);
      const std::int64_t share_end = std::min(end - entry.first_task, entry.tasks);
      loop_.run(share_of(entry), task - entry.first_task, share_end, workspace);
      task = entry.first_task + share_end;
    }
  }

  void list_shares() {
    const auto add = [&](std::int64_t expert, std::int64_t first_row, std::int64_t end_row) {
      if (end_row > first_row) {
        entries_ = {reinterpret_cast<Entry*>(scratch_), entries_.size() + 1};
        entries_.back() = {.expert = expert, .first_row = first_row, .rows = end_row - first_row};
        rows_ += end_row - first_row;
      }
    };
    if (problem_.rows.experts == 0) {
      add(0, 0, problem_.rows.count);
    }
    for (std::int64_t expert = 0; expert < problem_.rows.experts; ++expert) {
      add(expert, operands_.ranges.starts[expert], operands_.ranges.ends[expert]);
    }
    std::ranges::sort(entries_, {},
                      [](const Entry& entry) { return std::pair(entry.rows, entry.expert); });
  }

  /// Neighbours with the same tokens, such as all the experts of a single token, stage them once.
  void place_shares() {
    const Entry* previous = nullptr;
    for (Entry& entry : entries_) {
      if (previous == nullptr || !has_same_tokens(*previous, entry)) {
        staged_rows_ += entry.rows;
      }
      entry.first_staged = staged_rows_ - entry.rows;
      entry.first_task = tasks_;
      entry.tasks = loop_.tasks(share_of(entry));
      tasks_ += entry.tasks;
      previous = &entry;
    }
  }

  [[nodiscard]] bool has_same_tokens(const Entry& a, const Entry& b) const {
    const auto tokens = [&](const Entry& entry) {
      return std::span(operands_.input.gather + entry.first_row, entry.rows);
    };
    return problem_.rows.gathered && std::ranges::equal(tokens(a), tokens(b));
  }

  /// The last one whose `first` is not beyond `index`.
  [[nodiscard]] const Entry& entry_with(std::int64_t index, std::int64_t Entry::*first) const {
    return *std::prev(std::ranges::upper_bound(entries_, index, {}, first));
  }

  [[nodiscard]] Share share_of(const Entry& entry) const {
    return {.problem = problem_,
            .operands = operands_,
            .panels = panels_,
            .expert = entry.expert,
            .first_row = entry.first_row,
            .rows = entry.rows,
            .staged = scratch_ + layout_.rows_at + entry.first_staged * layout_.bytes_per_row,
            .threads = ceil_div(threads_ * entry.rows, rows_),
            .counters = counters_};
  }

  const Matmul::Problem& problem_;
  const Matmul::Operands& operands_;
  const ProductLoop& loop_;
  Panels panels_;
  int threads_;
  std::byte* scratch_;
  std::uint32_t* counters_;
  ScratchLayout layout_;
  std::span<Entry> entries_;
  /// Of all shares together.
  std::int64_t rows_ = 0;
  std::int64_t staged_rows_ = 0;
  std::int64_t tasks_ = 0;
};

}  // namespace

std::int64_t ProductKernel::scratch_bytes(const Problem& problem, const Hardware& hardware) const {
  return ScratchLayout(problem, loop(problem), hardware.processors).bytes;
}

void ProductKernel::run(const Problem& problem, const Operands& operands,
                        const Execution& execution) const {
  const Schedule schedule(problem, operands, loop(problem), execution);
  schedule.stage();
  schedule.multiply();
}

}  // namespace narrowgauge::cpu
