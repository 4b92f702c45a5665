#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/module_reading.h"

namespace narrowgauge {

/// One number format that a config declares.
struct DeclaredFormat {
  /// With the type of scales that the producer usually writes.
  Scheme scheme;
  /// What a scheme does not say: "act-order".
  std::vector<std::string> traits = {};
  /// In the producer's own syntax. Empty means all the blocks' linear modules.
  std::vector<std::string> modules = {};
};

/// What can be told without the tensors.
struct QuantizationSummary {
  std::string method;
  std::vector<DeclaredFormat> formats = {};
  /// The modules that are left unquantized, in the producer's own syntax.
  std::vector<std::string> skipped = {};
  /// The element type that the KV cache was calibrated for, if any.
  std::string kv_cache = {};
};

/// Knows one producer's config and tensors.
class Reader {
 public:
  virtual ~Reader() = default;

  [[nodiscard]] virtual QuantizationSummary summary() const = 0;

  /// Endings of tensors' names that only a quantized module has. So does a weight that is not
  /// float.
  [[nodiscard]] virtual std::vector<std::string_view> marks() const = 0;

  /// Whether the config says that a linear module of a block is quantized.
  [[nodiscard]] virtual bool covers(const std::string& module) const = 0;

  virtual void read(ModuleReading& module) const = 0;

  /// Whether the config wants a module that is stored as floats to be quantized as it runs.
  [[nodiscard]] virtual bool simulates(const WeightRequest& /*request*/) const { return false; }
};

/// The reader for the quantization that a folder's config files declare; null if they declare
/// none. Throws `CheckpointError` if it is of a kind that no reader knows.
[[nodiscard]] std::unique_ptr<const Reader> declared_reader(const std::filesystem::path& folder);

/// The reader for a producer that declares nothing, if the tensors are its; else null.
[[nodiscard]] std::unique_ptr<const Reader> undeclared_reader(const TensorFiles& files);

}  // namespace narrowgauge
