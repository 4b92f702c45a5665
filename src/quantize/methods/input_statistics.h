#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/matrix.h"
#include "narrowgauge/context.h"

namespace narrowgauge {

/// One value for each column. All are zero if no row was seen.
struct ColumnSummary {
  std::int64_t rows = 0;
  std::vector<float> mean_magnitudes;
  std::vector<float> mean_squares;
  /// The range is widened to hold 0.
  std::vector<float> least;
  std::vector<float> greatest;

  [[nodiscard]] std::vector<float> largest_magnitudes() const;

  /// Whether every input was zero, or there was none: either says nothing about the weights.
  [[nodiscard]] bool is_blank() const;
};

/// What calibration learns about the input of a layer. It lies on the context's device, and the
/// context must outlive it.
class InputStatistics {
 public:
  enum class Detail : std::uint8_t {
    columns,
    /// Also the mean of x xᵀ, which takes 4 K² bytes from the first row on.
    hessian,
  };

  InputStatistics(Context& context, std::int64_t columns, Detail detail);
  InputStatistics(InputStatistics&&) noexcept = default;
  InputStatistics& operator=(InputStatistics&&) noexcept = default;
  InputStatistics(const InputStatistics&) = delete;
  InputStatistics& operator=(const InputStatistics&) = delete;
  ~InputStatistics() = default;

  /// Takes in `[..., K]` floats on the context's device, in stream order and without waiting.
  void add(const Tensor& inputs);

  /// From now on, all is reported as if each column had been divided by its scale.
  void divide_columns(std::span<const float> scales);

  [[nodiscard]] Context& context() const { return *context_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return std::ssize(divisors_); }
  [[nodiscard]] Detail detail() const { return detail_; }

  /// Waits for the device. Throws if an input was not finite.
  [[nodiscard]] ColumnSummary summary() const;

  /// The Hessian's rows and columns in `order`, with `damping` added to the diagonal, on the
  /// device. With a `width`, only the diagonal blocks of that size, one below the other. Needs a
  /// row to have been seen.
  [[nodiscard]] Tensor hessian(const std::vector<std::int32_t>& order, float damping,
                               std::optional<std::int64_t> width = {}) const;

 private:
  Context* context_;
  Detail detail_;
  std::int64_t rows_ = 0;
  std::vector<float> divisors_;
  Tensor measures_;
  /// Sums of products, in the upper triangle.
  std::optional<Tensor> products_;
};

}  // namespace narrowgauge
