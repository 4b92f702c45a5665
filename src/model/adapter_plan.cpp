#include "model/adapter_plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/peft_folder.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;
using Root = ModuleNames::Root;
using Tensors = std::map<std::string, StoredTensor>;

/// What the name of a module or a tensor is under another root; none if it is not under `from`.
std::optional<std::string> moved(const std::string& name, const ModuleNames& names,
                                 const Root& from, const Root& to) {
  const auto is_within = [&](std::string_view root, std::string_view module) {
    return !module.empty() && (name + '.').starts_with(concat(root, module, '.'));
  };
  if (is_within(from.head, names.head)) {
    return concat(to.head, name.substr(from.head.size()));
  }
  for (const std::string_view module :
       {names.token_embedding, names.position_embedding, names.blocks, names.final_norm}) {
    if (is_within(from.body, module)) {
      return concat(to.body, name.substr(from.body.size()));
    }
  }
  return std::nullopt;
}

/// Between the adapter's names and the checkpoint's, which differ if other classes saved them.
class Renaming {
 public:
  Renaming(const ModuleNames& names, const PeftFolder& adapter, const WeightSource& source)
      : names_(names), checkpoint_root_(find_root(names, source)) {
    Tensors all = adapter.lora_modules();
    all.insert(adapter.whole_tensors().begin(), adapter.whole_tensors().end());
    adapter_root_ = std::ranges::max(names.roots, {}, [&](const Root& root) {
      return std::ranges::count_if(all, [&](const auto& entry) {
        return moved(entry.first, names, root, root).has_value();
      });
    });
  }

  [[nodiscard]] std::optional<std::string> in_checkpoint(const std::string& name) const {
    return moved(name, names_, adapter_root_, checkpoint_root_);
  }

  [[nodiscard]] std::string in_adapter(const std::string& name) const {
    return moved(name, names_, checkpoint_root_, adapter_root_).value();
  }

  /// The embedding and the head, in the checkpoint.
  [[nodiscard]] std::vector<std::string> vocabulary_modules() const {
    return {concat(checkpoint_root_.body, names_.token_embedding),
            concat(checkpoint_root_.head, names_.head)};
  }

 private:
  const ModuleNames& names_;
  Root checkpoint_root_;
  Root adapter_root_;
};

/// Where the embedding and the head are stored as one, a saved weight of either stands for both,
/// unless it was trained as a copy.
void replace_tied(Checkpoint& checkpoint, const LoraConfig& config, const Renaming& renaming,
                  Tensors& replacements) {
  std::vector<std::string> modules = renaming.vocabulary_modules();
  const auto is_stored = [&](const std::string& module) {
    return checkpoint.contains(module + ".weight") || checkpoint.is_quantized(module);
  };
  if (is_stored(modules[0]) == is_stored(modules[1])) {
    return;
  }
  if (is_stored(modules[1])) {
    std::swap(modules[0], modules[1]);
  }
  const std::string stored = modules[0] + ".weight";
  for (const std::string& module : modules) {
    if (!config.unties(renaming.in_adapter(module))) {
      if (const auto shared = replacements.extract(module + ".weight")) {
        checkpoint.replace(stored, shared.mapped());
      }
    }
  }
  const std::string borrowed = modules[1] + ".weight";
  if (replacements.contains(stored) && !replacements.contains(borrowed)) {
    require<CheckpointError>(!checkpoint.is_quantized(modules[0]), locate(replacements.at(stored)),
                             " would have to be untied from a quantized table");
    replacements.emplace(borrowed, checkpoint.files().at(stored));
  }
}

class AdapterPlanner {
 public:
  AdapterPlanner(DecoderPlan& plan, const WeightSource& source, const fs::path& folder)
      : plan_(plan),
        adapter_(folder),
        renaming_(plan.config.names, adapter_, source),
        unplaced_(adapter_.lora_modules()) {}

  void run() {
    for (BlockPlan& block : plan_.blocks) {
      adapt(block.attention);
      std::visit([this](auto& mlp) { this->adapt(mlp); }, block.mlp);
    }
    adapt_head();
    check_leftovers();
    warn(untargeted_,
         "has tensors for modules that its config does not target, so as in peft "
         "they stay as they are: ");
    warn(absent_, "has no tensors for modules that its config targets, so they stay as they are: ");
  }

 private:
  void adapt(AttentionPlan& attention) {
    adapt(attention.input);
    adapt(attention.output);
    if (attention.latent) {
      adapt(attention.latent->query);
      merge_into(attention.latent->expansion);
    }
  }

  void adapt(MlpPlan& mlp) {
    adapt(mlp.up);
    adapt(mlp.down);
  }

  void adapt(MixturePlan& mixture) {
    merge_into(mixture.router);
    if (mixture.shared_gate) {
      merge_into(*mixture.shared_gate);
    }
  }

  void adapt(ProjectionPlan& projection) {
    for (ProductPlan& product : projection.products) {
      adapt(product, product.modules);
    }
  }

  /// For a module that always runs as floats, so that no code has to change.
  void merge_into(ProjectionPlan& projection) {
    adapt(projection);
    ProductPlan& product = projection.products.front();
    if (product.update) {
      product.update->merges = true;
      product.spec.element = product.update->dtype;
    }
  }

  void adapt(ProductPlan& product, const std::vector<std::string>& modules) {
    const LoraConfig& config = adapter_.config();
    // Tensor cores want both operands alike.
    UpdatePlan update = {.dtype = plan_.device.is_host() ? DType::f32 : plan_.dtype};
    std::int64_t first_output = 0;
    for (std::size_t index = 0; index < modules.size(); ++index) {
      const std::string module = renaming_.in_adapter(modules[index]);
      const WeightSpec& weight = product.parts[index].spec;
      const bool has_tensors = unplaced_.erase(module) > 0;
      const bool is_target = config.targets(module);
      if (has_tensors && is_target) {
        update.parts.push_back({adapter_.lora(module, {weight.n, weight.k}), first_output});
      } else if (has_tensors) {
        untargeted_.push_back(module);
      } else if (is_target && config.names_targets()) {
        absent_.push_back(module);
      }
      first_output += weight.n;
    }
    if (!update.parts.empty()) {
      product.update = std::move(update);
      has_effect_ = true;
    }
  }

  void adapt_head() {
    // Its own name, even if it borrows the embedding's weight.
    ProductPlan& head = plan_.head.products.front();
    adapt(head, {renaming_.vocabulary_modules().back()});
    if (head.update && plan_.head.epilogue.softcap) {
      throw CheckpointError(locate(head.update->parts.front().lora.a) +
                            " adapts a head whose logits are capped, which is not supported; "
                            "merge the adapter with peft");
    }
  }

  void check_leftovers() {
    for (const auto& [name, tensor] : adapter_.whole_tensors()) {
      const std::optional<std::string> own_name = renaming_.in_checkpoint(name);
      if (own_name && std::ranges::count(plan_.unused_tensors, *own_name) == 0) {
        has_effect_ = true;
      } else {
        unplaced_.emplace(name, tensor);
      }
    }
    for (const auto& [name, tensor] : unplaced_) {
      const auto is_in_name = [&tensor = tensor](std::string_view part) {
        return tensor.name.find(part) != std::string::npos;
      };
      if (std::ranges::any_of(plan_.config.names.unused, is_in_name)) {
        continue;
      }
      require<CheckpointError>(!plan_.config.mixture || !is_in_name("expert"), locate(tensor),
                               " adapts an expert, which a model's adapter cannot; merge the "
                               "adapter with peft");
      throw CheckpointError(
          concat(locate(tensor), " has no place in this ", plan_.config.family, " model"));
    }
    require<CheckpointError>(
        has_effect_, adapter_.file().native(),
        ": has no tensor for any module of this model that its config targets");
  }

  void warn(const std::vector<std::string>& modules, std::string_view problem) {
    if (!modules.empty()) {
      plan_.warnings.push_back(concat(adapter_.file().native(), ": ", problem, first_few(modules)));
    }
  }

  DecoderPlan& plan_;
  PeftFolder adapter_;
  Renaming renaming_;
  Tensors unplaced_;
  std::vector<std::string> untargeted_;
  std::vector<std::string> absent_;
  bool has_effect_ = false;
};

}  // namespace

Checkpoint open_checkpoint(const fs::path& folder, const DecoderConfig& config,
                           const LoadOptions& options) {
  Checkpoint checkpoint(folder, options.adapter.value_or(""));
  if (!options.adapter) {
    return checkpoint;
  }
  const PeftFolder adapter(*options.adapter);
  const Renaming renaming(config.names, adapter, checkpoint);
  Tensors replacements;
  for (const auto& [name, tensor] : adapter.whole_tensors()) {
    if (const std::optional<std::string> own_name = renaming.in_checkpoint(name)) {
      replacements.emplace(*own_name, tensor);
    }
  }
  if (config.tied_embeddings) {
    replace_tied(checkpoint, adapter.config(), renaming, replacements);
  }
  for (const auto& [name, tensor] : replacements) {
    checkpoint.replace(name, tensor);
  }
  return checkpoint;
}

void plan_adapter(DecoderPlan& plan, const WeightSource& source, const fs::path& adapter) {
  AdapterPlanner(plan, source, adapter).run();
}

}  // namespace narrowgauge
