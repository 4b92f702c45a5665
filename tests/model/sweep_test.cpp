#include "model/sweep.h"

#include "checkpoint/checkpoint.h"
#include "model/module_builder.h"
#include "model/tiny_checkpoint.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

/// Sums in another order, in fp32.
constexpr double kReordering = 2e-5;

class Sweeping : public DeviceTest {};

TEST_P(Sweeping, GivesTheWholeModelsResults) {
  for (const TinyCheckpoint& tiny :
       {TinyCheckpoint::windowed(), TinyCheckpoint::deepseek(), TinyCheckpoint::gpt2()}) {
    SCOPED_TRACE(tiny.config.at("model_type"));
    const TemporaryFolder folder;
    tiny.write(folder);
    const LoadOptions options = {.device = GetParam(), .dtype = DType::f32};
    const Checkpoint source(folder.path());
    const DecoderPlan plan =
        plan_decoder(read_decoder_config(read_config(folder.path())), source, options);
    const TokenSequences texts = {random_tokens(30, 1), {}, random_tokens(530, 2)};

    Context context(GetParam());
    Sweep sweep(plan, context, texts);
    sweep.rehearse([](const Pass& pass) {
      pass.write_hidden(Tensor::allocate(DType::f32, {pass.tokens(), TinyCheckpoint::kHidden}));
    });
    for (const BlockPlan& block : plan.blocks) {
      sweep.run_block(block, source);
    }

    const Model model = tiny.load(options);
    const AdaptedProjection head = build_projection(plan.head, source, GetParam());
    const Tensor states = model.hidden_states(context, texts[0]);
    const Tensor last =
        Tensor::view(states.slice(0, 2, 3).data(), DType::f32, {30, TinyCheckpoint::kHidden});
    EXPECT_LT(relative_error(sweep.read_hidden(0), last), kReordering);
    EXPECT_LT(relative_error(sweep.read_logits(head, {.sequence = 2, .first = 5, .tokens = 525}),
                             logits_of(model, texts[2]).slice(0, 5, 530)),
              kReordering);
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(Sweeping);

}  // namespace
}  // namespace narrowgauge::test
