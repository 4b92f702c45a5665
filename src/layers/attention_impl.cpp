#include "layers/attention_impl.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "core/check.h"
#include "layers/attention_limits.h"
#include "layers/rope.h"

namespace narrowgauge {
namespace {

using Form = AttentionCall::Form;
using Parts = CacheAppend::Parts;

std::optional<Window> shifted_window(const AttentionOptions& options) {
  const std::optional<Window>& window = options.mask.window;
  if (!window || !window->shifts_positions) {
    return std::nullopt;
  }
  require(options.rope && !rotation_of(*options.rope).extension &&
              std::holds_alternative<std::monostate>(options.score.bias),
          "attention: a window that shifts positions needs a rotation that does not depend on the "
          "sequence's length, and takes no bias");
  return window->sink_tokens > 0 ? window : std::nullopt;
}

/// Adds a copy of each form, with one change.
template <class Change>
void add_variants(std::vector<Form>& forms, const Change& change) {
  const std::size_t count = forms.size();
  for (std::size_t index = 0; index < count; ++index) {
    forms.push_back(forms[index]);
    change(forms.back());
  }
}

}  // namespace

Attention::Impl::Impl(const AttentionOptions& options, Device device)
    : device_(device),
      core_(options, device),
      cache_layer_{.key_value_heads = core_.heads().key_value,
                   .key_size = core_.heads().size,
                   .value_size = core_.heads().narrow_values,
                   .latent = options.latent,
                   .window = core_.mask().window,
                   .sink_tokens = core_.mask().sink_tokens},
      shifted_window_(shifted_window(options)) {}

Parts Attention::Impl::forward_parts() const {
  return is_cross() ? Parts::queries : Parts::all;
}

Form Attention::Impl::check(const Context& context, const AttentionStep& step, DType dtype,
                            Parts parts) const {
  const AttentionBatch::Impl& batch = step.batch.impl();
  check_context(context);
  require(batch.device() == device_, "attention: the layer was built for ", device_,
          ", but the batch is on ", batch.device());
  check_form(batch.traits().form, parts);
  core_.split().check_batch("attention: the layer", step.batch);
  core_.check(batch.traits());

  const Form form = {
      .batch = batch.view(caller(step, dtype)),
      .dtype = dtype,
      .parts = parts,
      .page_bytes = batch.scratch_bytes(caller(step, dtype)),
      .padded_rows = batch.extras().padding() ? std::optional(batch.all_rows()) : std::nullopt,
      .shifted = parts == Parts::all && shifts(batch.traits().shape)};
  require(!form.shifted || batch.traits().shape.max_keys <= WindowShift::kMaxTokens,
          "attention: a window that shifts positions serves sequences of up to ",
          WindowShift::kMaxTokens, " tokens, beyond which fp32 angles drift, got ",
          batch.traits().shape.max_keys);
  require(!form.shifted || batch.extras().window_shift(shifted_window_.value()).has_value(),
          "attention: a sequence has outgrown a window that shifts positions, which needs a cache "
          "with that very window, as `cache_layer` describes it");
  return form;
}

void Attention::Impl::run(Context& context, const AttentionStep& step, const Form& form,
                          const AttentionRows& rows) const {
  const AttentionBatch::Impl& batch = step.batch.impl();
  batch.check_stored(caller(step, form.dtype));
  AttentionCall::Operands operands = {.rows = rows,
                                      .padding = batch.extras().padding().value_or(PaddedRows{})};
  if (form.shifted) {
    operands.shift = batch.extras().window_shift(shifted_window_.value()).value();
  }
  const AttentionCall call(core_, form);
  call.run(context, batch.view(caller(step, form.dtype), call.page_memory(context)), operands);
  batch.mark_stored(step.layer);
}

void Attention::Impl::prepare(Preparation& preparation, const Context& context,
                              const AttentionLimits& limits) const {
  check_context(context);
  check_limits(limits, cache_layer_, context);
  require(limits.cache != nullptr || !is_cross(), "prepare: cross attention needs a cache");
  require(!limits.trees || !is_cross(), "prepare: cross attention takes no trees");

  Form plain = {.batch = {}, .dtype = limits.dtype, .parts = forward_parts()};
  std::vector<CacheFormat> formats;
  if (limits.cache != nullptr) {
    formats = {limits.cache->impl().format(limits.layer)};
  } else {
    formats = uncached_formats(cache_layer_, limits);
    plain.page_bytes = most_uncached_bytes(cache_layer_, limits);
  }

  std::vector<Form> forms;
  for (const BatchTraits& traits : mask_traits(limits)) {
    forms.emplace_back(plain).batch.traits = traits;
  }
  if (limits.cache != nullptr && shifts({.max_keys = limits.keys + limits.rows})) {
    add_variants(forms, [](Form& form) { form.shifted = true; });
  }
  if (limits.log_sums) {
    add_variants(forms, [](Form& form) { form.log_sums = true; });
  }
  if (limits.cache != nullptr) {
    forms.emplace_back(plain).parts = Parts::keys_and_values;
  }
  // A call with an unaligned output does all that one with an aligned output does.
  for (Form& form : forms) {
    form.aligned = false;
  }
  if (limits.padded_rows) {
    add_variants(forms, [](Form& form) { form.padded_rows = 0; });
  }

  for_each_shape(limits, [&](const BatchShape& shape) {
    for (Form& form : forms) {
      form.batch.traits.shape = shape;
      // Padding only lengthens the last copy, and every number of rows gets its turn.
      form.padded_rows = form.padded_rows ? std::optional(shape.tokens) : std::nullopt;
      for (const CacheFormat& format : formats) {
        form.batch.format = format;
        AttentionCall(core_, form).prepare(preparation);
      }
    }
  });
}

AttentionBatch::Impl::Caller Attention::Impl::caller(const AttentionStep& step, DType dtype) const {
  return {.operation = "attention", .needs = cache_layer_, .dtype = dtype, .layer = step.layer};
}

bool Attention::Impl::shifts(const BatchShape& shape) const {
  return shifted_window_ && shape.max_keys > shifted_window_->keys;
}

void Attention::Impl::check_context(const Context& context) const {
  require(context.device() == device_, "attention: the layer was built for ", device_,
          ", but the context is on ", context.device());
}

void Attention::Impl::check_form(BatchForm form, Parts parts) const {
  if (parts == Parts::keys_and_values) {
    require(form == BatchForm::appending,
            "attention: keys and values can only be stored by a batch that appends to a cache");
  } else if (is_cross()) {
    require(form == BatchForm::reading,
            "attention: cross attention needs a batch that reads the cache in which the encoder's "
            "keys and values were stored");
  } else {
    require(form != BatchForm::reading,
            "attention: a batch that only reads its cache needs a layer of cross attention");
  }
}

}  // namespace narrowgauge
