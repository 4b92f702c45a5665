#include "bench/attention.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "bench/timing.h"
#include "core/check.h"
#include "formats/numbers.h"
#include "layers/dispatch.h"
#include "model/random_model.h"
#include "ops/attention.h"

namespace narrowgauge::bench {
namespace {

using Numbers = std::vector<std::int32_t>;

constexpr std::int64_t kPageTokens = 64;

void validate(const AttentionCase& entry) {
  const Heads& heads = entry.heads;
  const std::int64_t max_size = entry.latent ? Heads::kMaxLatentSize : Heads::kMaxSize;
  require(heads.key_value > 0 && heads.query % heads.key_value == 0 && heads.size <= max_size,
          "bench: the key/value heads must divide the query heads, and the head size be at most ",
          max_size, ", but they are ", heads.key_value, ", ", heads.query, " and ", heads.size);
  const std::int64_t max_values = std::min(heads.size, Heads::kMaxLatentValues);
  require(heads.value_size() > 0 && heads.value_size() <= max_values,
          "bench: the values' size must be 1 to ", max_values, ", but is ", heads.value_size());
  require(entry.new_tokens <= entry.keys, "bench: the keys include the new tokens', but there are ",
          entry.keys, " and ", entry.new_tokens);
  check_size("the batch", entry.sequences, entry.keys);
  check_size("a token's queries", heads.query, heads.size);
  check_size("the queries", entry.sequences * entry.new_tokens, heads.query * heads.size);
  check_size("the keys", entry.sequences * round_up(entry.keys, kPageTokens),
             heads.key_value * heads.size);
}

Numbers progression(std::int64_t count, std::int64_t step) {
  Numbers numbers(count);
  for (std::int64_t index = 0; index < count; ++index) {
    numbers[index] = static_cast<std::int32_t>(index * step);
  }
  return numbers;
}

Numbers shuffled(Numbers numbers) {
  std::ranges::shuffle(numbers, std::minstd_rand());
  return numbers;
}

/// Ragged ones have the same total. Each is the mean of one quantile of the distribution.
Numbers cached_lengths(const AttentionCase& entry) {
  const std::int64_t total = entry.sequences * (entry.keys - entry.new_tokens);
  const auto of_longest = [&](std::int64_t count) {
    const double part = static_cast<double>(count) / static_cast<double>(entry.sequences);
    const double share = entry.ragged && count > 0 ? part * (1 - std::log(part)) : part;
    return std::llround(share * static_cast<double>(total));
  };
  Numbers lengths(entry.sequences);
  for (std::int64_t rank = 0; rank < entry.sequences; ++rank) {
    lengths[rank] = static_cast<std::int32_t>(of_longest(rank + 1) - of_longest(rank));
  }
  return shuffled(lengths);
}

/// The batch's tables on the device, with the pages in random order.
class Tables {
 public:
  Tables(const AttentionCase& entry, Device device)
      : Tables(entry, cached_lengths(entry), device) {}

  [[nodiscard]] const BatchShape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t slots() const { return pages_ * kPageTokens; }

  [[nodiscard]] BatchTables view() const {
    return {.first_token = static_cast<const std::int32_t*>(first_token_.data()),
            .cached = static_cast<const std::int32_t*>(cached_.data()),
            .sequence_of = static_cast<const std::int32_t*>(sequence_of_.data()),
            .page_table = static_cast<const std::int32_t*>(page_table_.data()),
            .table_stride = stride()};
  }

 private:
  Tables(const AttentionCase& entry, const Numbers& cached, Device device)
      : shape_{.sequences = entry.sequences,
               .tokens = entry.sequences * entry.new_tokens,
               .max_new_tokens = entry.new_tokens,
               .max_keys = std::ranges::max(cached) + entry.new_tokens},
        pages_(std::transform_reduce(cached.begin(), cached.end(), std::int64_t{0}, std::plus(),
                                     [this](std::int32_t length) { return pages_for(length); })),
        first_token_(on(device, progression(entry.sequences + 1, entry.new_tokens))),
        cached_(on(device, cached)),
        sequence_of_(on(device, sequences_of_tokens())),
        page_table_(on(device, page_table(cached))) {}

  [[nodiscard]] std::int64_t stride() const { return ceil_div(shape_.max_keys, kPageTokens); }

  [[nodiscard]] std::int64_t pages_for(std::int32_t cached) const {
    return ceil_div(cached + shape_.max_new_tokens, kPageTokens);
  }

  [[nodiscard]] Numbers sequences_of_tokens() const {
    Numbers sequences;
    for (std::int32_t sequence = 0; sequence < shape_.sequences; ++sequence) {
      sequences.insert(sequences.end(), shape_.max_new_tokens, sequence);
    }
    return sequences;
  }

  [[nodiscard]] Numbers page_table(const Numbers& cached) const {
    const Numbers pages = shuffled(progression(pages_, 1));
    Numbers table(shape_.sequences * stride());
    auto next = pages.begin();
    for (std::int64_t sequence = 0; sequence < shape_.sequences; ++sequence) {
      next = std::ranges::copy_n(next, pages_for(cached[sequence]), &table[sequence * stride()]).in;
    }
    return table;
  }

  static Tensor on(Device device, const Numbers& numbers) {
    return upload(Tensor::view(numbers.data(), DType::i32, {std::ssize(numbers)}), device);
  }

  BatchShape shape_;
  std::int64_t pages_;
  Tensor first_token_;
  Tensor cached_;
  Tensor sequence_of_;
  Tensor page_table_;
};

/// Keys or values, and the scales of any codes.
struct Pool {
  Tensor elements;
  std::optional<Tensor> scales = {};

  [[nodiscard]] Pool on(Device device) const {
    return {.elements = upload(elements, device),
            .scales = scales ? std::optional(upload(*scales, device)) : std::nullopt};
  }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(elements.data()); }
  [[nodiscard]] float* scale_data() const {
    return scales ? static_cast<float*>(scales->data()) : nullptr;
  }
};

/// A slot's heads together have length 1.
Pool random_pool(const AttentionCase& entry, std::int64_t slots) {
  const std::int64_t columns = entry.heads.key_value * entry.heads.size;
  const Tensor numbers = random_matrix(slots, columns, 2);
  if (!entry.codes) {
    return {.elements = convert(numbers, entry.dtype)};
  }

  // Four deviations then fill the range of i8.
  const float gain = 32 * std::sqrt(static_cast<float>(columns));
  const Tensor codes = Tensor::allocate(*entry.codes, {slots, columns});
  const Matrix source = as_matrix(numbers, "numbers");
  const Matrix target = as_matrix(codes, "codes");
  std::vector<float> row(columns);
  for (std::int64_t slot = 0; slot < slots; ++slot) {
    load_numbers(source.row(slot), numbers.dtype(), row);
    std::ranges::transform(row, row.begin(), [gain](float number) { return number * gain; });
    store_numbers(target.row(slot), *entry.codes, row);
  }
  const std::vector<float> scales(slots * entry.heads.key_value, 1 / gain);
  return {
      .elements = codes,
      .scales = convert(Tensor::view(scales.data(), DType::f32, {std::ssize(scales)}), DType::f32)};
}

struct Activations {
  Tensor queries;
  Pool keys;
  Pool values;
  Tensor output;
};

}  // namespace

std::int64_t AttentionCase::operand_bytes() const {
  const auto bytes_of_head = [&](std::int64_t size) {
    return codes ? bytes_of(*codes, size) + bytes_of(DType::f32, 1) : bytes_of(dtype, size);
  };
  const std::int64_t slot =
      bytes_of_head(heads.size) + (latent ? 0 : bytes_of_head(heads.value_size()));
  return sequences *
         (bytes_of(dtype, new_tokens * heads.query * heads.size) + keys * heads.key_value * slot);
}

double time_attention(Context& context, const AttentionCase& entry) {
  validate(entry);
  const Heads& heads = entry.heads;
  const Device device = context.device();
  const Tables tables(entry, device);
  const std::int64_t tokens = tables.shape().tokens;
  const Tensor queries = convert(random_matrix(tokens, heads.query * heads.size, 1), entry.dtype);
  const Pool keys = random_pool(entry, tables.slots());
  const auto make = [&] {
    const Pool own_keys = keys.on(device);
    const Tensor output = context.allocate(entry.dtype, {tokens, heads.query * heads.value_size()});
    // The keys' numbers serve as values too, and have room for narrower ones.
    return Activations{.queries = upload(queries, device),
                       .keys = own_keys,
                       .values = entry.latent ? own_keys : keys.on(device),
                       .output = touched(context, output)};
  };
  Ring<Activations> copies(make(), cold_copies(entry.operand_bytes(), context.device()),
                           [&](const Activations& /*first*/) { return make(); });

  // The random matrices' rows have length 1. This gives the scores a variance of 1.
  const auto scale = static_cast<float>(std::sqrt(heads.query * heads.key_value * heads.size));
  const Attend::Problem problem = {
      .batch = tables.shape(),
      .heads = heads,
      .dtype = entry.dtype,
      .cache = {.page_tokens = kPageTokens,
                .codes = entry.codes,
                .token_scales = entry.codes.has_value(),
                .latent = entry.latent},
      .score = {.scale = scale},
      .math = entry.math,
  };
  return seconds_per_call(context, copies.size(), [&] {
    const Activations& next = copies.next();
    const Attend::Operands operands = {
        .queries = as_matrix(next.queries, "queries"),
        .batch = tables.view(),
        .cache = {.keys = next.keys.data(),
                  .values = next.values.data(),
                  .key_scales = next.keys.scale_data(),
                  .value_scales = next.values.scale_data()},
        .output = as_matrix(next.output, "output"),
    };
    run<Attend>(context, problem, operands, entry.kernel);
  });
}

}  // namespace narrowgauge::bench
