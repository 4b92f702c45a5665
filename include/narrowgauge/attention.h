#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "narrowgauge/attention_batch.h"
#include "narrowgauge/attention_options.h"
#include "narrowgauge/operations.h"

namespace narrowgauge {

/// One layer's part in a step.
struct AttentionStep {
  AttentionBatch batch;
  /// The layer's number in the batch's cache, if it has one.
  std::int64_t layer = 0;
};

/// The steps that a layer is prepared for.
struct AttentionLimits {
  DType dtype = DType::f32;
  /// The most in one batch, padding and other context ranks' included.
  std::int64_t rows = 1;
  std::int64_t sequences = 1;
  /// The most that one sequence has cached.
  std::int64_t keys = 0;
  /// Null for uncached batches. It serves all layers that are stored like this one.
  const KvCache* cache = nullptr;
  std::int64_t layer = 0;

  // What steps may also bring. Each takes kernels of its own.
  bool padded_rows = false;
  bool key_masks = false;
  /// Packed or not.
  bool masks = false;
  bool trees = false;
  bool log_sums = false;
};

/// Of one float type, on the layer's device. Each is `[..., heads x size]` or `[..., heads, size]`,
/// where the leading axes are the batch's rows and amount to one stride. They are only read.
struct AttentionInputs {
  Tensor queries;
  /// Cross attention takes neither, and a latent layer no values.
  std::optional<Tensor> keys = {};
  std::optional<Tensor> values = {};
};

/// Attention on queries, keys and values that have been projected: it clips, normalises and rotates
/// them, caches the last two, and attends. Immutable; copies share their tables.
class Attention {
 public:
  Attention(const AttentionOptions& options, Device device);

  [[nodiscard]] Device device() const;
  /// Those of its inputs and output: with tensor ranks, this rank's.
  [[nodiscard]] const Heads& heads() const;

  /// What it needs of a `KvCache`. Codes and their scales may be added.
  [[nodiscard]] CacheLayer cache_layer() const;

  /// The batch is a reading one for cross attention, and otherwise appending or uncached. `output`
  /// is like the queries, but with heads of the values' size. `log_sums` is dense fp32
  /// `[..., query heads]`, for the logarithms of the softmax's denominators.
  ///
  /// A token that sees no key gives zeros, and a log-sum of minus infinity. Rows of padding are not
  /// read, and give zeros in both.
  void forward(Context& context, const AttentionStep& step, const AttentionInputs& inputs,
               const Tensor& output, const std::optional<Tensor>& log_sums = {}) const;

  /// With an output of `[..., heads x size]` that is rounded to the inputs' type and then written
  /// as by `quantize`, such as in the `input_form()` of the next `Linear`.
  void forward(Context& context, const AttentionStep& step, const AttentionInputs& inputs,
               const QuantizedTensor& output, const QuantizeOptions& options = {}) const;

  /// Caches the keys and values of an appending batch without attending, as an encoder's are once
  /// for cross attention.
  void store(Context& context, const AttentionStep& step, const Tensor& keys,
             const std::optional<Tensor>& values = {}) const;

  /// Compiles kernels and reserves scratch. After it, `forward` into floats and `store` neither
  /// compile, take device memory nor synchronize within the limits.
  void prepare(Context& context, const AttentionLimits& limits) const;

  class Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

}  // namespace narrowgauge
