#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "checkpoint/json.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::size_t kMaxAxes = 8;
constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
constexpr Json::Range kCount = {0, std::numeric_limits<std::int64_t>::max()};

constexpr std::string_view kDoubles = "F64";

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype = {};
};

constexpr auto kStoredTypes = std::to_array<StoredType>({
    {kDoubles, 64, DType::f32},
    {"F32", 32, DType::f32},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F8_E4M3", 8, DType::e4m3},
    {"F8_E5M2", 8, DType::e5m2},
    {"F8_E8M0", 8, DType::e8m0},
    {"F4", 4, DType::e2m1},
    {"I8", 8, DType::i8},
    {"U8", 8, DType::u8},
    {"I32", 32, DType::i32},
    {"I64", 64, DType::i64},
    {"BOOL", 8},
    {"I16", 16},
    {"U16", 16},
    {"U32", 32},
    {"U64", 64},
    {"C64", 64},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
});

const StoredType& read_type(const Json& name) {
  const auto* type = std::ranges::find(kStoredTypes, name.text(), &StoredType::name);
  name.expect(type != kStoredTypes.end(), "name a safetensors type");
  return *type;
}

Shape read_shape(const Json& extents) {
  Shape shape;
  std::int64_t room = kMaxElements;
  for (const Json& extent : extents.items(kMaxAxes)) {
    shape.push_back(extent.integer(kCount));
    // An empty tensor's other extents still make its strides.
    room /= std::max<std::int64_t>(shape.back(), 1);
    extents.expect(room > 0, "amount to at most 2^48 elements");
  }
  return shape;
}

struct Sections {
  std::string_view header;
  std::string_view data;
};

Sections split(std::string_view contents, const std::string& file) {
  std::uint64_t header_bytes = 0;
  require<CheckpointError>(contents.size() >= sizeof(header_bytes), file,
                           ": is truncated: ", contents.size(),
                           " bytes cannot hold a safetensors header");
  std::memcpy(&header_bytes, contents.data(), sizeof(header_bytes));
  const std::string_view rest = contents.substr(sizeof(header_bytes));

  require<CheckpointError>(header_bytes <= Json::kMaxBytes, file,
                           ": is not a safetensors file: its header would take ", header_bytes,
                           " bytes, and the limit is ", Json::kMaxBytes);
  require<CheckpointError>(header_bytes <= rest.size(), file, ": is truncated: its header takes ",
                           header_bytes, " bytes, but only ", rest.size(), " follow");
  return {.header = rest.substr(0, header_bytes), .data = rest.substr(header_bytes)};
}

/// A tensor's entry in the header, consistent in itself.
struct Entry {
  std::string name;
  StoredType type;
  Shape shape;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Entry read_entry(const Json& header, const std::string& name) {
  const Json fields = header[name];
  Entry entry = {
      .name = name, .type = read_type(fields["dtype"]), .shape = read_shape(fields["shape"])};

  const std::int64_t bits = std::accumulate(entry.shape.begin(), entry.shape.end(),
                                            std::int64_t{entry.type.bits}, std::multiplies<>());
  fields["shape"].expect(bits % 8 == 0, "amount to whole bytes");

  const Json offsets = fields["data_offsets"];
  const std::vector<Json> bounds = offsets.items(2);
  offsets.expect(bounds.size() == 2, "hold a beginning and an end");
  entry.begin = bounds[0].integer(kCount);
  entry.end = bounds[1].integer(kCount);
  if (entry.end - entry.begin != bits / 8) {
    offsets.reject(concat("span the ", bits / 8, " bytes of ", entry.type.name, ' ', entry.shape));
  }
  return entry;
}

void check_tiling(std::vector<Entry>& entries, std::int64_t data_bytes, const std::string& file) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::int64_t covered = 0;
  for (const Entry& entry : entries) {
    require<CheckpointError>(entry.begin == covered, file, ": tensor \"", entry.name, "\" ",
                             entry.begin < covered ? "overlaps another" : "follows a gap",
                             ": it begins at byte ", entry.begin, " of the data, not ", covered);
    require<CheckpointError>(entry.end <= data_bytes, file, ": is truncated: tensor \"", entry.name,
                             "\" ends at byte ", entry.end, " of the data, but there are only ",
                             data_bytes);
    covered = entry.end;
  }
  require<CheckpointError>(covered == data_bytes, file, ": has ", data_bytes - covered,
                           " stray bytes after its last tensor");
}

/// `bytes` need not be aligned.
Tensor round_doubles(std::string_view bytes, const Shape& shape) {
  Tensor rounded = Tensor::allocate(DType::f32, shape);
  auto* floats = static_cast<float*>(rounded.data());
  for (std::int64_t index = 0; index < rounded.elements(); ++index) {
    double value = 0;
    std::memcpy(&value, bytes.data() + index * sizeof(value), sizeof(value));
    floats[index] = static_cast<float>(value);
  }
  return rounded;
}

}  // namespace

std::vector<StoredTensor> StoredTensor::pieces(std::int64_t elements) const {
  const int bits = std::ranges::find(kStoredTypes, type_name, &StoredType::name)->bits;
  const std::int64_t piece_bytes = elements * bits / 8;
  std::vector<StoredTensor> result;
  for (std::int64_t begin = 0; begin < std::ssize(bytes); begin += piece_bytes) {
    StoredTensor& piece = result.emplace_back(*this);
    piece.bytes = bytes.substr(begin, piece_bytes);
    piece.shape = {std::ssize(piece.bytes) * 8 / bits};
  }
  return result;
}

bool StoredTensor::holds_floats() const {
  return dtype && is_float(*dtype);
}

Tensor StoredTensor::load() const {
  if (!dtype) {
    throw CheckpointError(
        concat(path.native(), ": tensor \"", name, "\" has the unsupported type ", type_name));
  }
  // The bytes of a relayed tensor lie in no file.
  const auto evict = [file = file, bytes = bytes](const void* /*data*/) {
    if (file) {
      file->evict(bytes);
    }
  };
  if (type_name == kDoubles) {
    Tensor rounded = round_doubles(bytes, shape);
    evict(bytes.data());
    return rounded;
  }
  // In a file only the whole tensor is padded to a byte, but in a `Tensor` each row is.
  require<CheckpointError>(dense_bytes(*dtype, shape) == std::ssize(bytes), path.native(),
                           ": tensor \"", name, "\" of type ", type_name,
                           " must have rows of whole bytes, but has shape ", shape);
  const Tensor view = Tensor::view(bytes.data(), *dtype, shape, {.owner = {bytes.data(), evict}});
  return is_element_aligned(view) ? view : convert(view, *dtype);
}

std::string_view stored_name_of(DType type) {
  const auto* stored = std::ranges::find_if(kStoredTypes, [type](const StoredType& each) {
    return each.dtype == type && each.name != kDoubles;
  });
  require(stored != kStoredTypes.end(), "write: safetensors has no type ", type);
  return stored->name;
}

std::vector<StoredTensor> read_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const Sections sections = split(file->contents(), path.native());
  const Json header = Json::parse(sections.header, path.native());

  std::vector<Entry> entries;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") {
      entries.push_back(read_entry(header, name));
    }
  }
  check_tiling(entries, std::ssize(sections.data), path.native());

  std::vector<StoredTensor> tensors;
  tensors.reserve(entries.size());
  for (Entry& entry : entries) {
    tensors.push_back({
        .name = std::move(entry.name),
        .path = path,
        .type_name = entry.type.name,
        .dtype = entry.type.dtype,
        .shape = std::move(entry.shape),
        .file = file,
        .bytes = sections.data.substr(entry.begin, entry.end - entry.begin),
    });
  }
  return tensors;
}

}  // namespace narrowgauge
