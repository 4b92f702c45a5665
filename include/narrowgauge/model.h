#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/context.h"
#include "narrowgauge/kv_cache.h"
#include "narrowgauge/model_description.h"
#include "narrowgauge/parallel.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge {

struct LoadOptions {
  /// By default, a usable GPU that the model fits on, or else the CPU.
  std::optional<Device> device = {};
  /// What the blocks' weights are quantized to. By default they stay as stored. Weights that are
  /// already quantized are requantized, with a warning.
  std::optional<Scheme> scheme = {};
  /// The same for the output head.
  std::optional<Scheme> head_scheme = {};
  /// Of activations. By default, fp32 on the host and the checkpoint's type on a GPU.
  std::optional<DType> dtype = {};
  /// Lowers the model's own limit on the length of a sequence.
  std::optional<std::int64_t> max_context = {};
  /// CPU threads for quantizing and packing; 0 takes OpenMP's default.
  int threads = 0;
  /// Called as the parts of the model are built. It may throw to abandon the load.
  std::function<void(std::int64_t done, std::int64_t total)> progress = {};
  Math math = Math::exact;
  /// Leaves activations unquantized, whatever the schemes or the checkpoint say.
  bool weight_only = false;
  /// `i8` or `e4m3`, to quantize the KV cache. It takes a checkpoint's scales if they were
  /// calibrated for that type, and else each token gets its own. By default the cache has the
  /// activations' type, whatever the checkpoint asks for.
  std::optional<DType> cache_codes = {};
  /// A LoRA or DoRA adapter's folder, as peft saves it; see docs/adapters.md.
  std::optional<std::filesystem::path> adapter = {};
  /// Every rank loads the model and makes the same calls, and each gets all the logits.
  Parallel parallel = {};
};

/// Which tokens of a batch get a row of logits. Rows are in the batch's order.
enum class LogitRows : std::uint8_t {
  last,  ///< the last of each sequence that brings any
  all,
};

/// New tokens for some sequences of a cache: prompts, parts of prompts and single tokens alike.
struct Batch {
  struct Sequence {
    /// Its number in the cache. A batch names a sequence at most once.
    std::int64_t index = 0;
    std::span<const std::int32_t> tokens;
    /// Dynamic RoPE and LongRoPE depend on the sequence's length, which is the larger of this and
    /// the length after the step. Give it if the sequence comes in parts: LongRoPE refuses a step
    /// that is on the other side of its original context than the steps before.
    std::int64_t planned_length = 0;
  };

  std::vector<Sequence> sequences;
  LogitRows logits = LogitRows::last;
};

/// The largest step to prepare for.
struct StepLimits {
  /// New tokens, in all.
  std::int64_t tokens = 1;
  LogitRows logits = LogitRows::last;
};

/// A decoder-only transformer on one device. Immutable; copies share the weights.
class Model {
 public:
  [[nodiscard]] const ModelDescription& description() const;
  [[nodiscard]] Device device() const { return description().device; }

  /// A step on it runs in chunks of `batch_tokens`, which is lowered to what suits the device.
  [[nodiscard]] KvCache make_cache(const CacheOptions& options) const;

  /// Appends the batch to the cache and writes fp32 logits `[rows, vocabulary]` on the model's
  /// device, in stream order. A long batch runs in chunks, so scratch stays bounded. If it throws,
  /// the cache is as it was, except that a device which fails after the first chunk empties the
  /// sequences whose windows have moved on. It copies tables from the host, so a CUDA graph cannot
  /// capture it.
  void step(Context& context, const Batch& batch, KvCache& cache, const Tensor& logits) const;

  /// Compiles kernels and reserves scratch. After it, a `step` within `limits`, on a cache like
  /// this one or smaller, neither compiles nor takes device memory.
  void prepare(Context& context, const KvCache& cache, const StepLimits& limits) const;

  /// The logits of every token of one text, as fp32 `[tokens, vocabulary]` on the host.
  [[nodiscard]] Tensor logits(Context& context, std::span<const std::int32_t> tokens) const;

  /// The hidden states of one text, as fp32 `[layers + 1, tokens, hidden size]` on the host: the
  /// embedding, and then the output of each block. The final norm is not applied.
  [[nodiscard]] Tensor hidden_states(Context& context, std::span<const std::int32_t> tokens) const;

  struct Impl;
  /// For the library's own use.
  explicit Model(std::shared_ptr<const Impl> impl);
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Reads config.json and safetensors from a folder, one block at a time. docs/checkpoints.md lists
/// the quantized formats that it reads.
[[nodiscard]] Model load_model(const std::filesystem::path& folder,
                               const LoadOptions& options = {});

/// What `load_model` would make, from the configuration, the tensors' headers and a few small
/// tensors. A device that the options name need not be present.
[[nodiscard]] ModelDescription describe_model(const std::filesystem::path& folder,
                                              const LoadOptions& options = {});

}  // namespace narrowgauge
