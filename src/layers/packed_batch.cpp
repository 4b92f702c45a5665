#include "layers/packed_batch.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/matrix.h"
#include "layers/context_impl.h"
#include "layers/flag_bits.h"

namespace narrowgauge {
namespace {

using Sequence = AttentionBatch::Sequence;

constexpr std::int64_t kMaxWords = std::int64_t{1} << 28;
constexpr std::uint32_t kAllBits = ~std::uint32_t{0};

void grow(std::vector<std::int32_t>& words, std::int64_t count) {
  const std::int64_t total = std::ssize(words) + count;
  require(total <= kMaxWords, "batch: its tables and masks may take ", kMaxWords,
          " words of 32 bits, but would take ", total, "; split it");
  words.resize(total);
}

/// An empty mask lets every key through.
void pack_bits(std::span<const std::uint8_t> mask, std::span<std::uint32_t> row) {
  if (mask.empty()) {
    std::ranges::fill(row, kAllBits);
  }
  set_bits(row, mask);
}

std::int64_t axes_of(const Sequence& sequence) {
  return sequence.positions.empty() ? 0 : std::ssize(sequence.positions) / sequence.tokens;
}

BatchTraits traits_of(BatchForm form, BatchSequences sequences, const CacheLedger* ledger) {
  BatchTraits traits = {.shape = {.sequences = std::ssize(sequences)}, .form = form};
  BatchShape& shape = traits.shape;
  for (const Sequence& sequence : sequences) {
    shape.tokens += sequence.tokens;
    shape.max_new_tokens = std::max(shape.max_new_tokens, sequence.tokens);
    shape.max_keys = std::max(shape.max_keys, cached_tokens(sequence, ledger) + sequence.tokens);

    traits.position_axes = std::max(traits.position_axes, static_cast<int>(axes_of(sequence)));
    traits.prefixed = traits.prefixed || sequence.prefix_length > 0;
    traits.padded = traits.padded || !sequence.key_mask.empty();
    if (!sequence.parents.empty()) {
      traits.custom = Mask::Custom::tree;
    } else if (!sequence.mask.empty() || !sequence.packed_mask.empty()) {
      traits.custom = Mask::Custom::all_keys;
    }
  }
  return traits;
}

std::int64_t page_tokens_of(const BatchShape& shape, const CacheLedger* ledger) {
  return ledger != nullptr ? ledger->options().page_tokens : ScratchPageTokens::of(shape);
}

std::int64_t custom_bits(const BatchTraits& traits) {
  if (traits.custom == Mask::Custom::none) {
    return 0;
  }
  return traits.custom == Mask::Custom::tree ? traits.shape.max_new_tokens : traits.shape.max_keys;
}

}  // namespace

std::int64_t cached_tokens(const Sequence& sequence, const CacheLedger* ledger) {
  if (sequence.page_list) {
    return sequence.page_list->cached;
  }
  return ledger != nullptr ? ledger->length(sequence.index) : 0;
}

std::int64_t key_count(const Sequence& sequence, BatchForm form, const CacheLedger* ledger) {
  return cached_tokens(sequence, ledger) + (form == BatchForm::reading ? 0 : sequence.tokens);
}

LayerBatch DeviceBatch::for_layer(const KvCache::Impl& cache, std::int64_t layer) const {
  LayerBatch view = {.traits = traits,
                     .format = cache.format(layer),
                     .tables = tables,
                     .mask = mask,
                     .cache = cache.pages(layer)};
  view.tables.page_table +=
      cache.ledger().pool_of(layer) * traits.shape.sequences * tables.table_stride;
  return view;
}

PackedBatch::Offsets::Offsets(const BatchTraits& traits, const CacheLedger* ledger)
    : table_stride(ceil_div(traits.shape.max_keys, page_tokens_of(traits.shape, ledger))),
      padding_stride(traits.padded ? ceil_div(traits.shape.max_keys, kWordBits) : 0),
      custom_stride(ceil_div(custom_bits(traits), kWordBits)),
      cached(first_token + traits.shape.sequences + 1),
      lengths(cached + traits.shape.sequences),
      prefix_lengths(lengths + traits.shape.sequences),
      sequence_of(prefix_lengths + traits.shape.sequences),
      positions(sequence_of + traits.shape.tokens),
      depths(positions + kPositionAxes * traits.shape.tokens),
      padding(depths + (traits.custom == Mask::Custom::tree ? traits.shape.tokens : 0)),
      custom(padding + traits.shape.sequences * padding_stride),
      page_tables(custom + traits.shape.tokens * custom_stride),
      extra(page_tables + (ledger != nullptr ? std::ssize(ledger->pools()) : 1) *
                              traits.shape.sequences * table_stride) {}

PackedBatch::PackedBatch(BatchForm form, BatchSequences sequences, const CacheLedger* ledger,
                         std::int64_t extra_words)
    : sequences_(sequences),
      ledger_(ledger),
      traits_(traits_of(form, sequences, ledger)),
      offsets_(traits_, ledger) {
  grow(words_, offsets_.extra + extra_words);

  std::int64_t row = 0;
  for (std::int32_t number = 0; number < shape().sequences; ++number) {
    pack_sequence(number, row);
    row += sequences[number].tokens;
  }
}

std::int64_t PackedBatch::max_bytes(const BatchShape& shape, const CacheLedger& ledger,
                                    std::int64_t extra_words) {
  return bytes_of(DType::i32, Offsets({.shape = shape}, &ledger).extra + extra_words);
}

LayerLayout::Pages PackedBatch::scratch_pages() const {
  LayerLayout::Pages pages = {.tokens = ScratchPageTokens::of(shape())};
  for (const Sequence& sequence : sequences_) {
    pages.count += ceil_div(sequence.tokens, pages.tokens);
  }
  return pages;
}

std::int64_t PackedBatch::add_extra(std::int64_t count) {
  const std::int64_t offset = std::ssize(extra());
  grow(words_, count);
  return offset;
}

void PackedBatch::append_to(Context& context, KvCache::Impl& cache) const {
  std::vector<CacheLedger::Growth> growths;
  growths.reserve(sequences_.size());
  for (std::int64_t number = 0; number < shape().sequences; ++number) {
    if (const Sequence& sequence = sequences_[number]; sequence.tokens > 0 && !sequence.page_list) {
      growths.push_back({.sequence = sequence.index,
                         .tokens = sequence.tokens,
                         .rope_length = words_[offsets_.lengths + number]});
    }
  }
  if (!growths.empty()) {
    cache.grow(context, growths);
  }
}

DeviceBatch PackedBatch::upload(Context& context, std::byte* memory) {
  pack_page_tables();
  context.impl().runtime().copy(std::as_bytes(std::span(words_)), memory, context.impl().stream());
  return tables_at(memory);
}

DeviceBatch PackedBatch::on_host() const {
  return tables_at(reinterpret_cast<const std::byte*>(words_.data()));
}

DeviceBatch PackedBatch::tables_at(const std::byte* memory) const {
  const auto* words = reinterpret_cast<const std::int32_t*>(memory);
  const auto* bits = reinterpret_cast<const std::uint32_t*>(memory);
  return {
      .traits = traits_,
      .tables = {.first_token = words + offsets_.first_token,
                 .cached = words + offsets_.cached,
                 .sequence_of = words + offsets_.sequence_of,
                 .positions = words + offsets_.positions,
                 .lengths = words + offsets_.lengths,
                 .page_table = words + offsets_.page_tables,
                 .table_stride = offsets_.table_stride},
      .mask = {.prefix_lengths = words + offsets_.prefix_lengths,
               .padding = {bits + offsets_.padding, offsets_.padding_stride},
               .custom = {bits + offsets_.custom, offsets_.custom_stride},
               .depths = words + offsets_.depths},
      .extra = words + offsets_.extra,
  };
}

std::span<std::uint32_t> PackedBatch::bits(std::int64_t offset, std::int64_t count) {
  return {reinterpret_cast<std::uint32_t*>(words_.data() + offset),
          static_cast<std::size_t>(count)};
}

void PackedBatch::pack_sequence(std::int32_t number, std::int64_t row) {
  const Sequence& sequence = sequences_[number];
  words_[offsets_.first_token + number + 1] = static_cast<std::int32_t>(row + sequence.tokens);
  words_[offsets_.cached + number] = static_cast<std::int32_t>(cached_tokens(sequence, ledger_));
  words_[offsets_.prefix_lengths + number] = static_cast<std::int32_t>(sequence.prefix_length);
  std::ranges::fill(words(offsets_.sequence_of + row, sequence.tokens), number);

  if (traits_.custom == Mask::Custom::tree) {
    pack_tree(number, row);
  }
  pack_positions(number, row);
  pack_masks(number, row);
}

void PackedBatch::pack_positions(std::int32_t number, std::int64_t row) {
  const Sequence& sequence = sequences_[number];
  const std::int32_t cached = words_[offsets_.cached + number];
  const auto index_of = [&](std::int32_t token) {
    return cached + (sequence.parents.empty() ? token : words_[offsets_.depths + row + token]);
  };

  const std::int64_t axes = axes_of(sequence);
  std::int64_t length = std::max<std::int64_t>(sequence.planned_length, cached);
  for (std::int32_t token = 0; token < sequence.tokens; ++token) {
    length = std::max<std::int64_t>(length, index_of(token) + 1);
    for (std::int64_t axis = 0; axis < kPositionAxes; ++axis) {
      const std::int64_t given = axes == 1 ? 0 : axis;
      const std::int32_t position =
          given < axes ? sequence.positions[given * sequence.tokens + token] : index_of(token);
      words_[offsets_.positions + axis * shape().tokens + row + token] = position;
    }
  }
  words_[offsets_.lengths + number] = static_cast<std::int32_t>(length);
}

/// A sequence without parents is a chain.
void PackedBatch::pack_tree(std::int32_t number, std::int64_t row) {
  const Sequence& sequence = sequences_[number];
  const std::span depths = words(offsets_.depths + row, sequence.tokens);
  const auto seen_by = [&](std::int64_t token) {
    return bits(offsets_.custom + (row + token) * offsets_.custom_stride, offsets_.custom_stride);
  };
  for (std::int64_t token = 0; token < sequence.tokens; ++token) {
    const std::int64_t parent = sequence.parents.empty() ? token - 1 : sequence.parents[token];
    if (parent >= 0) {
      depths[token] = depths[parent] + 1;
      std::ranges::copy(seen_by(parent), seen_by(token).begin());
    }
    set_bit(seen_by(token), token);
  }
}

void PackedBatch::pack_masks(std::int32_t number, std::int64_t row) {
  const Sequence& sequence = sequences_[number];
  pack_bits(sequence.key_mask,
            bits(offsets_.padding + number * offsets_.padding_stride, offsets_.padding_stride));
  if (traits_.custom != Mask::Custom::all_keys) {
    return;
  }
  for (std::int64_t token = 0; token < sequence.tokens; ++token) {
    const auto row_of = [&](auto mask) {
      const std::int64_t width = std::ssize(mask) / sequence.tokens;
      return mask.subspan(token * width, width);
    };
    const std::span seen =
        bits(offsets_.custom + (row + token) * offsets_.custom_stride, offsets_.custom_stride);
    if (sequence.packed_mask.empty()) {
      pack_bits(row_of(sequence.mask), seen);
    } else {
      std::ranges::copy(row_of(sequence.packed_mask), seen.begin());
    }
  }
}

void PackedBatch::pack_page_tables() {
  std::int32_t next_page = 0;
  for (std::int64_t number = 0; number < shape().sequences; ++number) {
    const Sequence& sequence = sequences_[number];
    std::int32_t* table = words_.data() + offsets_.page_tables + number * offsets_.table_stride;
    if (ledger_ == nullptr) {
      const auto count =
          static_cast<std::int32_t>(ceil_div(sequence.tokens, ScratchPageTokens::of(shape())));
      std::iota(table, table + count, next_page);
      next_page += count;
    } else if (sequence.page_list) {
      const std::span pages = sequence.page_list->pages;
      std::copy_n(pages.begin(), std::min(std::ssize(pages), offsets_.table_stride), table);
    } else {
      for (const PagePool& pool : ledger_->pools()) {
        pool.write_table(sequence.index, table);
        table += shape().sequences * offsets_.table_stride;
      }
    }
  }
}

}  // namespace narrowgauge
