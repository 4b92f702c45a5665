#include "layers/extra_tables.h"

#include <algorithm>

#include "core/check.h"

namespace narrowgauge {

ExtraTables::ExtraTables(PackedBatch& packed, const Source& source)
    : shape_(packed.shape()), padded_tokens_(source.options.padded_tokens) {
  if (padded_tokens_) {
    add_padding(packed, source.sequences, *padded_tokens_);
  }
  vision_ = VisionRows::of(source.sequences, source.options);
  if (vision_) {
    vision_offset_ = packed.add_extra(vision_->words());
    vision_->write(packed.extra().subspan(vision_offset_));
  }
  for (const Window& window : outgrown_windows(source.layers, shape_)) {
    shifts_.push_back({window, packed.add_extra(WindowShift::words(shape_))});
    WindowShift::write(window, packed.on_host(), packed.extra().subspan(shifts_.back().offset));
  }
  if (source.uncached) {
    add_counts(packed, source.sequences);
  }
  if (source.options.context_ranks) {
    require(!vision_, "batch: vision tokens cannot be split among ",
            source.options.context_ranks->ranks(), " context ranks");
    own_queries_ = QueryRuns(packed, source.sequences, source.options);
  }
}

void ExtraTables::place(const std::int32_t* words) {
  words_ = words;
  own_queries_.place(words);
  if (vision_) {
    vision_->place(words + vision_offset_);
  }
}

std::optional<PaddedRows> ExtraTables::padding() const {
  if (!padded_tokens_) {
    return std::nullopt;
  }
  return PaddedRows{.padded_tokens = *padded_tokens_,
                    .padded_rows = words_ + padding_offset_,
                    .packed_rows = words_ + padding_offset_ + shape_.tokens};
}

std::optional<WindowShift> ExtraTables::window_shift(const Window& window) const {
  for (const Shift& shift : shifts_) {
    if (are_alike(shift.window, window)) {
      return WindowShift::at(shift.window, shape_, words_ + shift.offset);
    }
  }
  return std::nullopt;
}

void ExtraTables::add_padding(PackedBatch& packed, BatchSequences sequences,
                              std::int64_t padded_tokens) {
  padding_offset_ = packed.add_extra(shape_.tokens + shape_.sequences * padded_tokens);
  const std::span padded_rows = packed.extra().subspan(padding_offset_);
  const std::span packed_rows = padded_rows.subspan(shape_.tokens);
  std::ranges::fill(packed_rows, static_cast<std::int32_t>(shape_.tokens));
  std::int32_t token = 0;
  for (std::int64_t number = 0; number < shape_.sequences; ++number) {
    const std::int64_t first = number * padded_tokens;
    for (std::int64_t row = first; row < first + sequences[number].tokens; ++row) {
      padded_rows[token] = static_cast<std::int32_t>(row);
      packed_rows[row] = token++;
    }
  }
}

void ExtraTables::add_counts(PackedBatch& packed, BatchSequences sequences) {
  counts_offset_ = packed.add_extra(shape_.sequences);
  std::ranges::transform(sequences, packed.extra().begin() + counts_offset_,
                         &AttentionBatch::Sequence::tokens);
}

}  // namespace narrowgauge
