#include "checkpoint/writers/checkpoint_writer.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "checkpoint/readers/producers.h"
#include "checkpoint/tensor_files.h"
#include "checkpoint/writers/companions.h"
#include "checkpoint/writers/disk.h"
#include "checkpoint/writers/layout.h"
#include "checkpoint/writers/output_modules.h"
#include "checkpoint/writers/plain_tensors.h"
#include "checkpoint/writers/remainder.h"
#include "checkpoint/writers/run_record.h"
#include "core/check.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;
using Tensors = std::vector<OutgoingTensor>;

void append(Tensors& tensors, const std::string& parent, const NamedTensors& children) {
  for (const auto& [suffix, tensor] : children) {
    tensors.push_back(outgoing(parent + suffix, tensor));
  }
}

Shape shape_of(const Piece& piece, const Shape& whole) {
  return {piece.rows.empty() ? whole[0] : std::ssize(piece.rows), whole[1]};
}

void check_as_planned(const PlannedModule& planned, const QuantizedWeight& weight) {
  const std::string& name = planned.source.name;
  const ModuleFormat format = format_of(name, weight);
  const Shape& shape = weight.codes().shape();
  require(format == planned.format && shape == planned.shape, "write: ", name, " is ",
          format.scheme.name(), ' ', shape, ", but was planned as ", planned.format.scheme.name(),
          ' ', planned.shape, ", or differs in its input scale");
}

}  // namespace

class CheckpointWriter::Impl {
 public:
  Impl(const fs::path& source, OutputPlan plan, const OutputOptions& options)
      : source_(source),
        plan_(std::move(plan)),
        model_type_(read_config(source)["model_type"].text("")),
        names_(model_type_, plan_.modules),
        remainder_(source, names_, plan_.modules),
        contents_(contents()),
        layout_(choose_layout(contents_)),
        joiner_(layout_->joiner(contents_)),
        staging_(source, options, record_of_run(source, plan_)) {
    for (std::string& module : contents_.floats) {
      module = joined_name(module);
    }
    for (const PlannedModule& module : plan_.modules) {
      planned_.emplace(module.source, &module);
    }
    while (finished_ < plan_.parts && (staging_.is_complete() || is_listed(shard(finished_)))) {
      ++finished_;
    }
  }

  [[nodiscard]] std::string layout() const { return std::string(layout_->name()); }
  [[nodiscard]] std::vector<std::string> warnings() const { return layout_->warnings(contents_); }
  [[nodiscard]] std::int64_t finished_parts() const { return finished_; }

  [[nodiscard]] NamedTensors saved_state() const {
    NamedTensors state;
    if (const fs::path path = state_after(finished_ - 1); is_listed(path)) {
      for (const StoredTensor& tensor : read_safetensors(path)) {
        state.emplace(tensor.name, tensor.load());
      }
    }
    return state;
  }

  void write(const OutputPart& part) {
    require(finished_ < plan_.parts, "write: all ", plan_.parts, " parts have been written");
    const Tensors tensors = joined(encode(part));
    // The shard marks the part as finished, so the state must be there first.
    if (!part.state.empty()) {
      Tensors state;
      append(state, "", part.state);
      add(state_after(finished_), state);
    }
    add(shard(finished_), tensors);
    ++finished_;
    remove_entry(state_after(finished_ - 2));
  }

  void finish() {
    require(finished_ == plan_.parts, "write: only ", finished_, " of ", plan_.parts,
            " parts have been written");
    if (!staging_.is_complete()) {
      add(shard(plan_.parts), unreplaced_tensors());
      staging_.add_text(staging_.files() / kIndexFile,
                        index_of_shards(staging_.files(), plan_.parts + 1));
      copy_companions(source_, staging_);
      add_config();
    }
    staging_.publish();
  }

 private:
  [[nodiscard]] OutputContents contents() const {
    OutputContents contents = {.model_type = model_type_,
                               .dtype = read_model_type(read_config(source_)),
                               .may_join_experts = true,
                               .floats = remainder_.modules(),
                               .cache = plan_.cache};
    for (const PlannedModule& module : plan_.modules) {
      validate(module.format.scheme);
      const std::vector<Piece> pieces = names_.pieces(module.source, module.shape.at(0));
      ModuleFormat format = module.format;
      format.scheme = scheme_of_pieces(format.scheme, pieces);
      for (const Piece& piece : pieces) {
        if (format.scheme.weights) {
          contents.quantized.push_back({piece.name, shape_of(piece, module.shape), format});
        } else {
          contents.floats.push_back(piece.name);
        }
      }
    }
    return contents;
  }

  [[nodiscard]] std::string joined_name(const std::string& module) const {
    return joiner_ ? joiner_->name_of(module) : module;
  }

  [[nodiscard]] Tensors joined(Tensors tensors) const {
    return joiner_ ? joiner_->join(std::move(tensors)) : tensors;
  }

  /// One for each part, and then one for the remainder.
  [[nodiscard]] fs::path shard(std::int64_t index) const {
    return staging_.files() / shard_name(index, plan_.parts + 1);
  }

  [[nodiscard]] fs::path state_after(std::int64_t part) const {
    return staging_.notes() / concat("state-", part);
  }

  void add(const fs::path& file, const Tensors& tensors) const {
    staging_.add(file, [&](const fs::path& path) { write_safetensors(path, tensors); });
  }

  [[nodiscard]] Tensors encode(const OutputPart& part) const {
    Tensors tensors;
    for (const auto& [module, weight] : part.modules) {
      const auto planned = planned_.find(module);
      require(planned != planned_.end(), "write: ", module.name, " is not in the plan");
      check_as_planned(*planned->second, weight);
      const std::vector<Piece> pieces = names_.pieces(module, weight.out_features());
      const Scheme scheme = scheme_of_pieces(weight.scheme(), pieces);
      for (const Piece& piece : pieces) {
        append(tensors, piece.name, encode(piece.name, piece_of(weight, piece, scheme)));
      }
    }
    for (const auto& [name, tensor] : part.tensors) {
      std::ranges::move(outgoing_tensors(name, tensor, names_), std::back_inserter(tensors));
    }
    for (const auto& [attention, scales] : part.cache_scales) {
      const bool is_planned = plan_.cache && scales.keys.size() == scales.values.size() &&
                              (plan_.cache->has_scales_by_head || scales.keys.size() == 1);
      require(is_planned, "write: the cache scales of ", attention, " are not as planned");
      append(tensors, attention, layout_->encode(scales));
    }
    return tensors;
  }

  [[nodiscard]] NamedTensors encode(const std::string& name, const QuantizedWeight& weight) const {
    if (weight.scheme().weights) {
      return layout_->encode(weight);
    }
    const Tensor& values = weight.codes();
    return {{".weight", is_stored_transposed(model_type_, name) ? values.transposed() : values}};
  }

  /// It reads the shards' headers, since some may be an earlier run's.
  [[nodiscard]] Tensors unreplaced_tensors() const {
    std::set<std::string> written;
    std::set<std::string> written_modules;
    for (std::int64_t part = 0; part < plan_.parts; ++part) {
      for (const StoredTensor& tensor : read_safetensors(shard(part))) {
        written.insert(tensor.name);
        if (!tensor.name.ends_with("bias")) {
          written_modules.insert(tensor.name.substr(0, tensor.name.rfind('.')));
        }
      }
    }
    for (const PlannedModule& module : plan_.modules) {
      const std::string name = names_.pieces(module.source, module.shape[0]).front().name;
      const bool is_in_stack = is_expert(name) && written_modules.contains(experts_of(name));
      require(written_modules.contains(name) || is_in_stack, "write: ", module.source.name,
              " is in the plan, but was in no part");
    }
    Tensors tensors = joined(remainder_.tensors());
    std::erase_if(tensors, [&](const OutgoingTensor& each) { return written.contains(each.name); });
    return tensors;
  }

  void add_config() const {
    nlohmann::json config = unquantized_config(source_);
    const auto plans_head = [](const PlannedModule& module) { return is_head(module.source.name); };
    if (std::ranges::any_of(plan_.modules, plans_head)) {
      config["tie_word_embeddings"] = false;
      if (config.contains("text_config") && config["text_config"].is_object()) {
        config["text_config"]["tie_word_embeddings"] = false;
      }
    }
    const nlohmann::json settings = layout_->settings(contents_);
    if (!settings.is_null() && (!contents_.quantized.empty() || contents_.cache)) {
      config["quantization_config"] = settings;
    }
    staging_.add_text(staging_.files() / "config.json", json_text(config));
  }

  fs::path source_;
  OutputPlan plan_;
  std::string model_type_;
  OutputModules names_;
  Remainder remainder_;
  OutputContents contents_;
  std::unique_ptr<const Layout> layout_;
  std::optional<ExpertJoiner> joiner_;
  /// After all that can refuse the plan, so that a refusal leaves the disk alone.
  Staging staging_;
  std::map<SourceModule, const PlannedModule*> planned_;
  std::int64_t finished_ = 0;
};

CheckpointWriter::CheckpointWriter(const fs::path& source, OutputPlan plan,
                                   const OutputOptions& options)
    : impl_(std::make_unique<Impl>(source, std::move(plan), options)) {}

CheckpointWriter::~CheckpointWriter() = default;

std::string CheckpointWriter::layout() const {
  return impl_->layout();
}

std::vector<std::string> CheckpointWriter::warnings() const {
  return impl_->warnings();
}

std::int64_t CheckpointWriter::finished_parts() const {
  return impl_->finished_parts();
}

NamedTensors CheckpointWriter::saved_state() const {
  return impl_->saved_state();
}

void CheckpointWriter::write(const OutputPart& part) {
  impl_->write(part);
}

void CheckpointWriter::finish() {
  impl_->finish();
}

}  // namespace narrowgauge
