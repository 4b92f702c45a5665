#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"
#include "model/check_generation.h"
#include "model/model_impl.h"
#include "narrowgauge/generation.h"

namespace narrowgauge {

void check_generation_options(const GenerationOptions& options) {
  require(options.max_tokens >= 0, "generate: max_tokens must not be negative, but is ",
          options.max_tokens);
  require(std::isfinite(options.temperature) && options.temperature >= 0,
          "generate: temperature must be finite and not negative, but is ", options.temperature);
  require(options.top_k >= 0, "generate: top_k must not be negative, but is ", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1,
          "generate: top_p must be above 0 and at most 1, but is ", options.top_p);
}

void check_generation(const ModelDescription& model, std::span<const std::int32_t> prompt,
                      const GenerationOptions& options) {
  require(!prompt.empty(), "generate: the prompt is empty, but must have at least one token");
  check_tokens("generate: the prompt", model, prompt);
  check_generation_options(options);
  for (const std::int32_t token : options.stop_tokens) {
    require(token >= 0 && token < model.vocabulary, "generate: stop token ", token,
            " is outside the vocabulary of 0 to ", model.vocabulary - 1);
  }
}

class Generator::Impl {
 public:
  Impl(Model model, Context& context, std::span<const std::int32_t> prompt,
       GenerationOptions options)
      : model_(std::move(model)),
        context_(context),
        options_(std::move(options)),
        budget_(
            std::min(options_.max_tokens, model_.description().max_context - std::ssize(prompt))),
        text_(prompt.begin(), prompt.end()),
        cache_(model_.make_cache({.tokens = std::ssize(prompt) + budget_})),
        logits_(context.allocate(DType::f32, {1, model_.description().vocabulary})),
        picked_(context.allocate(DType::i32, {1})) {
    Preparation preparation(context.impl().hardware());
    prepare_sequence(model_.impl(), preparation, std::ssize(prompt), std::ssize(prompt) + budget_);
    preparation.add<Sampling>(sampling_problem());
    preparation.finish(context);
  }

  std::optional<std::int32_t> next() {
    if (finish_reason_) {
      return std::nullopt;
    }
    check_overflow();
    if (generated_ == budget_) {
      const bool was_cut_short = budget_ < options_.max_tokens;
      finish_reason_ = was_cut_short ? FinishReason::context_full : FinishReason::max_tokens;
      return std::nullopt;
    }

    catch_up();
    const std::int32_t token = sample();
    overflowed_ = token < 0;
    check_overflow();
    if (stops_at(token)) {
      finish_reason_ = FinishReason::stop_token;
      return std::nullopt;
    }
    text_.push_back(token);
    ++generated_;
    return token;
  }

  [[nodiscard]] std::optional<FinishReason> finish_reason() const { return finish_reason_; }

 private:
  [[nodiscard]] Sampling::Problem sampling_problem() const {
    return {
        .rows = 1,
        .vocabulary = model_.description().vocabulary,
        .temperature = options_.temperature,
        .top_k = options_.top_k,
        .top_p = options_.top_p,
    };
  }

  /// Shows the model the tokens that are not in its cache: the prompt at first, then the latest
  /// one, and all of them again if the text has outgrown the rotation of the cached keys.
  void catch_up() {
    if (model_.impl().rope_switch_between(cache_.length(0), std::ssize(text_))) {
      cache_.release(0);
    }
    const Batch batch = {.sequences = {{.tokens = std::span(text_).subspan(cache_.length(0))}}};
    model_.step(context_, batch, cache_, logits_);
  }

  /// Only the token's id leaves the device.
  std::int32_t sample() {
    run<Sampling>(context_, sampling_problem(),
                  {
                      .logits = as_matrix(logits_, "the logits"),
                      .seed = options_.seed,
                      .draw = static_cast<std::uint64_t>(generated_),
                      .tokens = static_cast<std::int32_t*>(picked_.data()),
                  });
    std::int32_t token = 0;
    context_.copy(picked_, Tensor::view(&token, DType::i32, {1}));
    return token;
  }

  void check_overflow() const {
    const DType dtype = model_.description().dtype;
    require(!overflowed_, "generate: every logit after the token at position ",
            cache_.length(0) - 1, " is NaN or minus infinity, because ", dtype, " overflowed; ",
            dtype == DType::f16 ? "load the model with dtype bfloat16 or float32"
                                : "the weights may be damaged");
  }

  [[nodiscard]] bool stops_at(std::int32_t token) const {
    const bool ends_text = std::ranges::count(model_.description().stop_tokens, token) > 0;
    return (ends_text && !options_.ignore_model_stop_tokens) ||
           std::ranges::count(options_.stop_tokens, token) > 0;
  }

  Model model_;
  Context& context_;
  GenerationOptions options_;
  /// The most tokens that the options and the context allow.
  std::int64_t budget_;
  /// The prompt, and what has been generated.
  std::vector<std::int32_t> text_;
  KvCache cache_;
  Tensor logits_;
  Tensor picked_;
  std::int64_t generated_ = 0;
  /// Sampling found nothing to pick, so there is no way to go on.
  bool overflowed_ = false;
  std::optional<FinishReason> finish_reason_;
};

Generator::Generator(Model model, Context& context, std::span<const std::int32_t> prompt,
                     GenerationOptions options) {
  check_context("generate", model.description(), context);
  check_generation(model.description(), prompt, options);
  impl_ = std::make_unique<Impl>(std::move(model), context, prompt, std::move(options));
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

std::optional<std::int32_t> Generator::next() {
  return impl_->next();
}

std::optional<FinishReason> Generator::finish_reason() const {
  return impl_->finish_reason();
}

}  // namespace narrowgauge
