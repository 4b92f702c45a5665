// compressed-tensors, as llm-compressor writes it: groups of modules, each with a format of its
// own.

#include <algorithm>
#include <map>

#include "checkpoint/packed_codes.h"
#include "checkpoint/readers/compressed_tensors_config.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

using compressed_tensors::Arguments;
using compressed_tensors::Group;

constexpr std::string_view kRegexPrefix = "re:";

void add_entry(ModuleList& list, std::string_view entry) {
  const bool is_regex = entry.starts_with(kRegexPrefix);
  list.add(entry.substr(is_regex ? kRegexPrefix.size() : 0),
           is_regex ? NameSyntax::regex : NameSyntax::exact);
}

/// A config may target classes, which the tensors do not tell.
std::string class_of(const std::string& module) {
  const std::string leaf = module.substr(module.rfind('.') + 1);
  const bool is_table = (leaf.find("embed") != std::string::npos && leaf != "embed_out") ||
                        leaf == "wte" || leaf == "wpe";
  return is_table ? "Embedding" : "Linear";
}

/// Only the shape tells whether fields straddle words, which in older versions they do not.
BitFields fields_in(const StoredTensor& words, int bits, std::int64_t k) {
  const BitFields straddling = {.bits = bits};
  const BitFields padded = {.bits = bits, .padded = true};
  const std::int64_t count = words.shape[1];
  const bool differ = 32 % bits != 0 && k * bits > 32;
  require<CheckpointError>(count == straddling.words_for(k) || count == padded.words_for(k),
                           locate(words), " has shape ", words.shape, ", but ", k, " inputs of ",
                           bits, " bits take ", straddling.words_for(k), " words");
  require<CheckpointError>(!differ || straddling.words_for(k) != padded.words_for(k), locate(words),
                           " is ambiguous: versions of compressed-tensors pack ", bits,
                           " bits in two ways, and ", k, " inputs take as many words in both");
  return count == straddling.words_for(k) ? straddling : padded;
}

BitFields read_packed_integers(ModuleReading& module, const Arguments& weights) {
  const StoredTensor& words = module.take_any(".weight_packed", {DType::i32});
  const StoredTensor& shape = module.take(".weight_shape", {DType::i64, DType::i32}, {2});
  const Shape extents = load_integers(shape);
  require<CheckpointError>(
      extents[0] == words.shape[0] && 1 <= extents[1] && extents[1] <= 32 * words.shape[1],
      locate(shape), " holds ", extents, ", but \"", words.name, "\" has shape ", words.shape);
  const BitFields fields = fields_in(words, weights.bits, extents[1]);
  module.set_codes(words, extents, weights.format,
                   [fields](const Tensor& stored, const WeightPart& part) {
                     return unpack_columns(stored, fields, part);
                   });
  return fields;
}

/// Codes of 4 bits or fewer that each take a byte.
void read_narrow_integers(ModuleReading& module, const Quantization& format) {
  const StoredTensor& bytes = module.take_any(".weight", {DType::i8});
  module.set_codes(
      bytes, bytes.shape, format, [&bytes](const Tensor& whole, const WeightPart& part) {
        const Tensor stored = convert(part_of(whole, part), DType::i8);
        const auto [least, most] = std::ranges::minmax(
            std::span(static_cast<const std::int8_t*>(stored.data()), stored.elements()));
        require<CheckpointError>(-8 <= least && most <= 7, locate(bytes),
                                 " must hold codes of -8 to 7, but holds ", int{least}, " to ",
                                 int{most});
        return convert(stored, DType::i4);
      });
}

/// Returns how they were packed, if in words.
std::optional<BitFields> read_codes(ModuleReading& module, const Arguments& weights) {
  const DType element = weights.format.element;
  const bool is_integer = element == DType::i4 || element == DType::i8;
  if (is_integer && (module.has(".weight_shape") || !module.has(".weight"))) {
    return read_packed_integers(module, weights);
  }
  if (element == DType::i4) {
    read_narrow_integers(module, weights.format);
  } else {
    module.take_plain_codes(element == DType::e2m1 ? ".weight_packed" : ".weight", weights.format);
  }
  return std::nullopt;
}

void read_zeros(ModuleReading& module, const std::optional<BitFields>& fields) {
  constexpr std::string_view kZeros = ".weight_zero_point";
  const Shape blocks = module.blocks();
  if (!fields || module.peek(kZeros).dtype != DType::i32) {
    const StoredTensor& zeros = module.take(kZeros, {DType::i8}, blocks);
    module.note_channels(zeros);
    module.set_zeros([&zeros, blocks] { return reshaped(zeros.load(), blocks); });
    return;
  }
  const Shape shape = {fields->words_for(blocks[0]), blocks[1]};
  const StoredTensor& words = module.take(kZeros, {DType::i32}, shape);
  module.note_channels(words);
  module.set_zeros([&words, shape, packing = *fields, n = blocks[0]] {
    const Tensor along_n = reshaped(words.load(), shape).transposed();
    return unpack_columns(along_n, packing, n, DType::i8).transposed();
  });
}

/// Some versions store zero points of 0 for symmetric formats.
bool has_zero_points(ModuleReading& module, std::string_view suffix, const Quantization& format) {
  if (format.zero_points != ZeroPoints::none) {
    return true;
  }
  if (module.has(suffix) && !is_all_zero(module.peek(suffix))) {
    return true;
  }
  module.skip(suffix);
  return false;
}

void read_weights(ModuleReading& module, const Arguments& weights) {
  const std::optional<BitFields> fields = read_codes(module, weights);
  module.take_scales(".weight_scale");
  if (weights.format.outer_block) {
    module.take_outer_scales(".weight_global_scale", ScaleSense::divides);
  }
  if (has_zero_points(module, ".weight_zero_point", weights.format)) {
    read_zeros(module, fields);
  }
  if (weights.act_order || module.has(".weight_g_idx")) {
    module.take_groups(".weight_g_idx");
  }
}

void read_inputs(ModuleReading& module, const Arguments& inputs) {
  Quantization format = inputs.format;
  const bool has_one_scale = format.outer_block || format.block == kPerTensor;
  if (inputs.bits != bit_width(format.element) || (inputs.is_static && !has_one_scale)) {
    module.leave_activations(concat("no product takes ", inputs.is_static ? "static " : "",
                                    inputs.bits, "-bit activations of that kind"));
    return;
  }
  if (inputs.is_static && format.outer_block) {
    module.take_input_scale(".input_global_scale", ScaleSense::divides);
  } else if (inputs.is_static) {
    module.take_input_scale(".input_scale");
    if (has_zero_points(module, ".input_zero_point", format)) {
      format.zero_points = ZeroPoints::integer;
      module.take_input_zero_point(".input_zero_point");
    }
  }
  module.set_activations(format);
}

class CompressedTensorsReader final : public Reader {
 public:
  explicit CompressedTensorsReader(const Declaration& declaration)
      : groups_(compressed_tensors::read_groups(declaration.settings)),
        targets_(declaration.settings["config_groups"]),
        skipped_(declaration.settings["ignore"]),
        summary_{.method = "compressed-tensors",
                 .skipped = ModuleList(declaration.settings["ignore"], NameSyntax::exact).entries(),
                 .kv_cache = read_kv_cache(declaration.settings["kv_cache_scheme"])} {
    add_targets();
    for (const std::string& entry : summary_.skipped) {
      add_entry(skipped_, entry);
    }
    for (const Group& group : groups_) {
      summary_.formats.push_back(declared(group, read_model_type(declaration.config)));
    }
  }

  [[nodiscard]] QuantizationSummary summary() const override { return summary_; }

  /// Float weights have scales too, in the format "dense".
  [[nodiscard]] std::vector<std::string_view> marks() const override {
    if (std::ranges::all_of(groups_,
                            [](const Group& group) { return group.weights.has_value(); })) {
      return {".weight_packed", ".weight_shape", ".weight_scale"};
    }
    return {".weight_packed", ".weight_shape"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    const Group* group = group_of(module);
    return group != nullptr && group->weights && !is_skipped(module);
  }

  [[nodiscard]] bool simulates(const WeightRequest& request) const override {
    const Group* group = group_of(request.module);
    if (group == nullptr || group->weights || is_skipped(request.module)) {
      return false;
    }
    return group->simulates_weights ||
           (!request.weight_only && (group->inputs || group->quantizes_outputs));
  }

  void read(ModuleReading& module) const override {
    // A single group is right even if the modules have been renamed since.
    const Group* group = groups_.size() == 1 ? groups_.data() : group_of(module.name());
    if (group == nullptr || !group->weights) {
      throw CheckpointError(concat(locate(module.peek(".weight_scale")),
                                   " belongs to a quantized module that no config group targets"));
    }
    read_weights(module, *group->weights);
    if (group->inputs) {
      read_inputs(module, *group->inputs);
    }
    if (group->quantizes_outputs) {
      module.warn("the config quantizes some modules' outputs, which are left unquantized");
      module.skip(".output_scale");
    }
  }

 private:
  /// In the producer's order of preference: names, and then patterns by the alphabet.
  void add_targets() {
    std::map<std::pair<bool, std::string>, const Group*> sorted;
    for (const Group& group : groups_) {
      for (const std::string& target : group.targets) {
        sorted[{target.starts_with(kRegexPrefix), target}] = &group;
      }
    }
    for (const auto& [key, group] : sorted) {
      add_entry(targets_, key.second);
      targeted_groups_.push_back(group);
      if (!key.first) {
        named_groups_[key.second] = group;
      }
    }
  }

  [[nodiscard]] bool is_skipped(const std::string& module) const {
    return skipped_.contains(module) || skipped_.contains(class_of(module));
  }

  [[nodiscard]] const Group* group_of(const std::string& module) const {
    if (const std::optional<std::size_t> target = targets_.find(module)) {
      return targeted_groups_[*target];
    }
    const auto by_class = named_groups_.find(class_of(module));
    return by_class != named_groups_.end() ? by_class->second : nullptr;
  }

  static DeclaredFormat declared(const Group& group, DType model_type) {
    DeclaredFormat format = {.scheme = {}, .modules = group.targets};
    if (!group.weights) {
      return format;
    }
    Quantization weights = group.weights->format;
    weights.scale_type = is_float(weights.scale_type) ? model_type : weights.scale_type;
    format.scheme.weights = weights;
    format.traits = width_traits(group.weights->bits);
    if (group.weights->act_order) {
      format.traits.emplace_back("act-order");
    }
    if (group.inputs) {
      format.scheme.activations = group.inputs->format;
      if (group.inputs->is_static) {
        format.traits.emplace_back(kStaticActivations);
      }
    }
    return format;
  }

  std::vector<Group> groups_;
  ModuleList targets_;
  /// For each target.
  std::vector<const Group*> targeted_groups_;
  std::map<std::string, const Group*> named_groups_;
  ModuleList skipped_;
  QuantizationSummary summary_;
};

}  // namespace

std::unique_ptr<const Reader> compressed_tensors_reader(const Declaration& declaration) {
  return std::make_unique<CompressedTensorsReader>(declaration);
}

}  // namespace narrowgauge
