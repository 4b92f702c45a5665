#include "checkpoint/tensor_files.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <system_error>
#include <vector>

#include "checkpoint/json.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSingleFile = "model.safetensors";

std::vector<fs::path> files_ending(const fs::path& folder, std::string_view ending) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(ending) && !name.starts_with('.')) {
      files.push_back(entry.path());
    }
  }
  return files;
}

/// AutoGPTQ and QServe give the files names of their own, which will do if there is no other.
std::optional<fs::path> find_catalogue(const fs::path& folder) {
  for (const std::string_view name : {kSingleFile, kIndexFile}) {
    if (is_listed(folder / name)) {
      return folder / name;
    }
  }
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<fs::path> files = files_ending(folder, ending);
    const auto is_shard = [](const fs::path& file) {
      return file.filename().native().find("-of-") != std::string::npos;
    };
    if (files.size() == 1 && !is_shard(files.front())) {
      return files.front();
    }
  }
  return std::nullopt;
}

/// Judged by the name alone, because a hub cache links each file to a place outside the folder.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::count(name, fs::path("..")) == 0;
}

/// A bad entry counts as one, so that opening the shards reports it.
bool has_any_shard(const fs::path& index) {
  const Json weight_map = Json::read(index)["weight_map"];
  return std::ranges::any_of(weight_map.keys(), [&](const std::string& name) {
    const fs::path file = weight_map[name].text();
    return !stays_inside(file) || is_listed(index.parent_path() / file);
  });
}

}  // namespace

bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::string note_on_pickles(const fs::path& folder) {
  for (const std::string_view ending : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const std::vector<fs::path> pickles = files_ending(folder, ending); !pickles.empty()) {
      // A trainer leaves other pickles beside an adapter's, whose name sorts first.
      return concat("; ", std::ranges::min(pickles).filename().native(),
                    " is a pickle, which can run code and is never opened, so convert it to "
                    "safetensors");
    }
  }
  return "";
}

std::string why_no_weights(const fs::path& folder) {
  if (const std::optional<fs::path> catalogue = find_catalogue(folder)) {
    const bool is_bare_index = catalogue->extension() == ".json" && !has_any_shard(*catalogue);
    return is_bare_index ? catalogue->native() + ": none of the files that it lists is there" : "";
  }
  return concat(folder.native(), ": has neither ", kSingleFile, " nor ", kIndexFile,
                note_on_pickles(folder));
}

std::string locate(const StoredTensor& tensor) {
  return concat(tensor.path.native(), ": tensor \"", tensor.name, '"',
                tensor.expert ? concat(", in expert ", *tensor.expert, ',') : "");
}

TensorFiles::TensorFiles(const fs::path& folder) {
  const std::optional<fs::path> catalogue = find_catalogue(folder);
  if (!catalogue) {
    throw CheckpointError(why_no_weights(folder));
  }
  catalogue_ = *catalogue;
  if (catalogue_.extension() == ".json") {
    add_shards();
  } else {
    add_file(catalogue_);
  }
}

TensorFiles TensorFiles::with_only(const std::vector<StoredTensor>& tensors) const {
  TensorFiles files;
  files.catalogue_ = catalogue_;
  for (const StoredTensor& tensor : tensors) {
    files.put(tensor.name, tensor);
  }
  return files;
}

void TensorFiles::add_file(const fs::path& path) {
  for (const StoredTensor& tensor : read_safetensors(path)) {
    const auto [place, is_new] = tensors_.emplace(tensor.name, tensor);
    require<CheckpointError>(is_new, path.native(), ": tensor \"", tensor.name, "\" is also in ",
                             place->second.path.native());
  }
}

void TensorFiles::add_shards() {
  const Json weight_map = Json::read(catalogue_)["weight_map"];
  const std::string index = catalogue_.filename();
  std::set<fs::path> opened;
  for (const std::string& name : weight_map.keys()) {
    const Json shard = weight_map[name];
    const fs::path file = shard.text();
    shard.expect(stays_inside(file), "name a file inside the model's folder");

    const fs::path path = catalogue_.parent_path() / file.lexically_normal();
    if (opened.insert(path).second) {
      require<CheckpointError>(is_listed(path), path.native(), ": is missing, though ", index,
                               " puts tensor \"", name, "\" there");
      add_file(path);
    }
    require<CheckpointError>(contains(name) && tensors_.at(name).path == path, path.native(),
                             ": lacks tensor \"", name, "\", though ", index, " puts it there");
  }
}

const StoredTensor& TensorFiles::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw CheckpointError(locate(name) + " is missing");
  }
  return found->second;
}

std::string TensorFiles::locate(const std::string& name) const {
  return contains(name) ? narrowgauge::locate(tensors_.at(name))
                        : concat(catalogue_.native(), ": tensor \"", name, '"');
}

void TensorFiles::put(const std::string& name, const StoredTensor& tensor) {
  tensors_.insert_or_assign(name, tensor);
}

void TensorFiles::forget_weight(const std::string& module) {
  const std::string prefix = module + '.';
  std::erase_if(tensors_, [&](const auto& entry) {
    return entry.first.starts_with(prefix) && entry.first != prefix + "bias";
  });
}

}  // namespace narrowgauge
