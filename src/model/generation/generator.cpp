#include <algorithm>
#include <exception>
#include <utility>

#include "core/check.h"
#include "model/generation/check.h"
#include "model/generation/search.h"
#include "model/model_impl.h"

namespace narrowgauge {
namespace {

using Prompts = std::span<const std::vector<std::int32_t>>;

Continuation start(const std::vector<std::int32_t>& prompt, const ModelDescription& model,
                   std::int64_t max_tokens) {
  const std::int64_t length = std::ssize(prompt);
  const std::int64_t budget = std::min(max_tokens, model.max_context - length);
  const FinishReason limit =
      budget < max_tokens ? FinishReason::context_full : FinishReason::max_tokens;
  return {
      .text = prompt,
      .prompt_length = length,
      .max_length = length + budget,
      .limit = limit,
      .finish_reason = budget == 0 ? std::optional(limit) : std::nullopt,
  };
}

Job make_job(Model model, Context& context, Prompts prompts, GenerationOptions options) {
  const ModelDescription& description = model.description();
  if (!options.ignore_model_stop_tokens) {
    options.stop_tokens.insert(options.stop_tokens.end(), description.stop_tokens.begin(),
                               description.stop_tokens.end());
  }
  std::vector<Continuation> continuations;
  for (const std::vector<std::int32_t>& prompt : prompts) {
    continuations.push_back(start(prompt, description, options.max_tokens));
  }
  return {
      .model = std::move(model),
      .context = context,
      .options = std::move(options),
      .continuations = std::move(continuations),
  };
}

void check_overflow(const Continuation& continuation, DType dtype) {
  require(!continuation.overflowed, "generate: every logit after the token at position ",
          continuation.length() - 1, " is NaN or minus infinity, because ", dtype, " overflowed; ",
          dtype == DType::f16 ? "load the model with dtype bfloat16 or float32"
                              : "the weights may be damaged");
}

}  // namespace

/// Hands out the tokens that a search has settled, and advances it when they run out.
class Generator::Impl {
 public:
  explicit Impl(Job job) : job_(std::move(job)), cursors_(job_.continuations.size()) {
    Preparation preparation(job_.context.impl().hardware());
    search_ = job_.options.beams > 1 ? make_beam_search(job_, preparation)
                                     : make_chain_search(job_, preparation);
    preparation.finish(job_.context);
  }

  bool poll(std::int64_t prompt) {
    if (!has_answer(prompt)) {
      advance();
    }
    return has_answer(prompt);
  }

  std::optional<std::int32_t> next(std::int64_t prompt) {
    while (!has_answer(prompt)) {
      advance();
    }
    const Continuation& continuation = at(prompt);
    Cursor& cursor = cursors_[prompt];
    if (cursor.taken < continuation.generated()) {
      return continuation.text[continuation.prompt_length + cursor.taken++];
    }
    check_overflow(continuation, job_.model.description().dtype);
    cursor.has_ended = true;
    return std::nullopt;
  }

  [[nodiscard]] std::optional<FinishReason> finish_reason(std::int64_t prompt) const {
    const Continuation& continuation = at(prompt);
    return cursors_[prompt].has_ended ? continuation.finish_reason : std::nullopt;
  }

  [[nodiscard]] const Continuation& at(std::int64_t prompt) const {
    const std::int64_t count = std::ssize(job_.continuations);
    require(prompt >= 0 && prompt < count, "generate: a prompt's number must be from 0 to ",
            count - 1, ", but is ", prompt);
    return job_.continuations[prompt];
  }

 private:
  struct Cursor {
    std::int64_t taken = 0;
    bool has_ended = false;
  };

  [[nodiscard]] bool has_answer(std::int64_t prompt) const {
    const Continuation& continuation = at(prompt);
    return !continuation.is_open() || cursors_[prompt].taken < continuation.generated();
  }

  /// A step that fails may leave the caches ahead of the texts, so there is no second try.
  void advance() {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    try {
      search_->advance();
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  Job job_;
  std::vector<Cursor> cursors_;
  std::unique_ptr<Search> search_;
  std::exception_ptr failure_;
};

Generator::Generator(Model model, Context& context, Prompts prompts, GenerationOptions options) {
  check_context("generate", model.description(), context);
  check_generation(model.description(), prompts, options);
  impl_ = std::make_unique<Impl>(make_job(std::move(model), context, prompts, std::move(options)));
}

Generator::Generator(Model model, Context& context, std::span<const std::int32_t> prompt,
                     GenerationOptions options)
    : Generator(std::move(model), context,
                std::vector<std::vector<std::int32_t>>(1, {prompt.begin(), prompt.end()}),
                std::move(options)) {}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

std::optional<std::int32_t> Generator::next(std::int64_t prompt) {
  return impl_->next(prompt);
}

bool Generator::poll(std::int64_t prompt) {
  return impl_->poll(prompt);
}

std::optional<FinishReason> Generator::finish_reason(std::int64_t prompt) const {
  return impl_->finish_reason(prompt);
}

DraftCounts Generator::draft_counts(std::int64_t prompt) const {
  return impl_->at(prompt).drafts;
}

}  // namespace narrowgauge
