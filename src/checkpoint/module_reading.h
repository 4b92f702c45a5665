#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/stored_values.h"
#include "checkpoint/stored_weight.h"
#include "checkpoint/tensor_files.h"

namespace narrowgauge {

/// Whether a stored number dequantizes by multiplying or by dividing.
enum class ScaleSense : std::uint8_t { multiplies, divides };

/// Whether a table with an entry for each block lies as `[along N, along K]`, or the other way.
enum class TableOrder : std::uint8_t { channels_first, groups_first };

/// The tensors of one quantized module, which a reader turns into a `StoredWeight` by saying what
/// each is. A tensor is named by what follows the module's name: ".qweight". Each step checks what
/// it takes, and throws a `CheckpointError` that names file and tensor. The codes come first.
/// An expert of a stack looks like a module of its own.
class ModuleReading {
 public:
  using Types = std::initializer_list<DType>;

  ModuleReading(const TensorFiles& files, WeightRequest request);

  [[nodiscard]] const std::string& name() const { return request_.module; }
  [[nodiscard]] const TensorFiles& files() const { return files_; }
  [[nodiscard]] bool has(std::string_view suffix) const;
  /// Looks at a tensor without taking it.
  [[nodiscard]] const StoredTensor& peek(std::string_view suffix) const;

  /// A tensor of this shape, give or take axes of extent 1.
  const StoredTensor& take(std::string_view suffix, Types types, const Shape& shape);
  /// A tensor of any shape with so many axes.
  const StoredTensor& take_any(std::string_view suffix, Types types, std::size_t axes = 2);
  /// Notes that a tensor has no bearing on the result, if it is there.
  void skip(std::string_view suffix);

  /// `stored` holds a weight of `extents`, N and K.
  void set_codes(const StoredTensor& stored, const Shape& extents, const Quantization& format,
                 Unpack unpack, TableOrder order = TableOrder::channels_first);
  /// For codes that lie as the library's do: one or two to a byte, along K.
  void take_plain_codes(std::string_view suffix, const Quantization& format);

  [[nodiscard]] std::int64_t n() const { return weight_.spec.n; }
  [[nodiscard]] std::int64_t k() const { return weight_.spec.k; }
  /// `[blocks along N, blocks along K]`.
  [[nodiscard]] Shape blocks() const { return scale_shape(weight_.spec); }

  /// If the format's scales are floats, they may be of any float type, and keep it.
  void take_scales(std::string_view suffix, TableOrder order = TableOrder::channels_first);
  void set_scales(LazyTensor scales);
  void set_zeros(LazyTensor zeros, ZeroPoints kind = ZeroPoints::integer);
  /// One for the tensor, or for each row, as the format says.
  void take_outer_scales(std::string_view suffix, ScaleSense sense = ScaleSense::multiplies);
  void take_groups(std::string_view suffix);
  /// One for each input. The tensor may belong to another module.
  void take_multipliers(const StoredTensor& stored, ScaleSense sense = ScaleSense::multiplies);

  /// Notes that a tensor has entries for output channels. The steps above do so for theirs.
  void note_channels(const StoredTensor& stored, TableOrder order = TableOrder::channels_first);
  /// The axis along which they lie, if the tensor has more than one.
  [[nodiscard]] std::optional<int> channel_axis(const StoredTensor& stored) const;

  // These three have no effect on a weight-only request.
  void set_activations(const std::optional<Quantization>& format, const ScaleLimits& limits = {});
  void take_input_scale(std::string_view suffix, ScaleSense sense = ScaleSense::multiplies);
  void take_input_zero_point(std::string_view suffix);

  void warn(std::string warning);
  /// Warns that the activations stay unquantized, unless that was asked for.
  void leave_activations(std::string_view reason);

  [[nodiscard]] StoredWeight finish();

 private:
  const StoredTensor& take_typed(const StoredTensor& stored, Types types);
  const StoredTensor& take(const StoredTensor& stored, Types types, const Shape& shape);
  [[nodiscard]] Quantization& format() { return weight_.spec.scheme.weights.value(); }
  void settle_groups();
  void settle_activations();

  const TensorFiles& files_;
  WeightRequest request_;
  StoredWeight weight_;
  /// Null unless the module is a stack.
  std::shared_ptr<std::map<std::string, StoredTensor>> stack_parts_;
  const StoredTensor* codes_ = nullptr;
  std::map<std::string, int> channel_axes_;
};

/// The types that a float tensor may have.
inline constexpr ModuleReading::Types kFloatTypes = {DType::f32, DType::f16, DType::bf16};

}  // namespace narrowgauge
