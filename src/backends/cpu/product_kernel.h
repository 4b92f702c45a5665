#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/panels.h"
#include "ops/kernel.h"

// What all products have in common. Their rows are cut into shares, one for each weight. All rows
// are staged, and then the threads take tasks from all shares.
namespace narrowgauge::cpu {

/// The rows that meet one weight: an expert's, or all. It numbers them from 0.
struct Share {
  const Matmul::Problem& problem;
  const Matmul::Operands& operands;
  const Panels& panels;
  std::int64_t expert = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  /// Its part of the scratch, aligned to a cache line.
  std::byte* staged = nullptr;
  /// How many threads' worth of all the work it is, rounded up.
  std::int64_t threads = 1;
  /// See `Execution::counters`.
  std::uint32_t* counters = nullptr;

  [[nodiscard]] const std::byte* weight() const {
    return operands.weight + expert * operands.expert_bytes;
  }

  /// Where a row lies in the input and among its scales.
  [[nodiscard]] std::int64_t source(std::int64_t row) const {
    return problem.rows.gathered ? operands.input.gather[first_row + row] : first_row + row;
  }

  /// Where a channel lies in the bias and the arrays like it.
  [[nodiscard]] std::int64_t term(std::int64_t channel) const {
    return expert * problem.weight.n + channel;
  }
};

/// One way to multiply a share.
class ProductLoop {
 public:
  struct Needs {
    /// Both are whole cache lines.
    std::int64_t bytes_per_row = 0;
    std::int64_t bytes_per_thread = 0;
    /// Whether a thread should take long runs of consecutive tasks.
    bool streams = false;
  };

  virtual ~ProductLoop() = default;

  [[nodiscard]] virtual Needs needs(const Matmul::Problem& problem) const = 0;
  virtual void stage(const Share& share, std::int64_t row) const = 0;
  [[nodiscard]] virtual std::int64_t tasks(const Share& share) const = 0;
  virtual void run(const Share& share, std::int64_t first_task, std::int64_t end_task,
                   std::byte* workspace) const = 0;
};

/// The loop of a `Product`, which is built from a share for each call.
template <class Product>
class LoopOf final : public ProductLoop {
 public:
  [[nodiscard]] static const ProductLoop& instance() {
    static const LoopOf loop;
    return loop;
  }

  [[nodiscard]] Needs needs(const Matmul::Problem& problem) const override {
    return Product::needs(problem);
  }
  void stage(const Share& share, std::int64_t row) const override { Product(share).stage(row); }
  [[nodiscard]] std::int64_t tasks(const Share& share) const override {
    return Product(share).tasks();
  }
  void run(const Share& share, std::int64_t first_task, std::int64_t end_task,
           std::byte* workspace) const override {
    const Product product(share);
    for (std::int64_t task = first_task; task < end_task; ++task) {
      product.run(task, workspace);
    }
  }
};

class ProductKernel : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const final;
  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const final;

 private:
  /// One for all shares. Loops differ in the order of their sums, so a choice by a share's rows
  /// would let one token's route change the bits of another's result.
  [[nodiscard]] virtual const ProductLoop& loop(const Problem& problem) const = 0;
};

}  // namespace narrowgauge::cpu
