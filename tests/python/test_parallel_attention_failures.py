"""Split layers of attention refuse on all ranks alike, and leave no rank waiting."""

import datetime
import os
import signal

import pytest
import torch.distributed

from attention_trials import HEADS, SIZE, WIDTH, Sequence, Trial, self_attention, widths_of
from narrowgauge import (
    Attention,
    DeviceError,
    InvalidArgument,
    JointAttention,
    SelfAttention,
    _exchanges,
)
from narrowgauge.attention import (
    InputNorm,
    JointOptions,
    JointStream,
    Mask,
    Options,
    Projections,
    QueryKeyNorm,
)
from narrowgauge.distributed import Parallel
from ranks import Died


def refuse(group):
    tensor, context = Trial(group, "tensor", "cpu"), Trial(group, "context", "cpu")

    def refused(message):
        return pytest.raises(InvalidArgument, match=message)

    with refused("cannot split 6 query heads and 6 key/value heads evenly among 4 tensor ranks"):
        Attention(tensor.both(Options(6, SIZE))[1])
    with refused("cannot split 12 query heads and 3 key/value heads evenly among 4"):
        Attention(tensor.both(Options(12, SIZE, key_value_heads=3))[1])
    with refused(r"cannot split 2 query heads .* among 4 ranks"):
        Attention(context.both(Options(2, SIZE))[1])
    with refused("must be two groups"):
        Attention(Options(16, SIZE, parallel=Parallel(tensor=group, context=group)))
    with refused("a norm over all 8 heads cannot follow a clip"):
        Attention(tensor.both(Options(8, SIZE, clip=1, norm=QueryKeyNorm(span="all_heads")))[1])
    with refused("in blocks of 32, but a rank's 1 heads give 16"):
        tensor.projections(Options(4, SIZE), [12 * SIZE], "mxfp4")
    with refused("vision tokens cannot be split among 4 context ranks"):
        context.batches([Sequence(2, vision=[0, 1])])

    options = Options(HEADS, SIZE)
    whole, own = tensor.projections(options, widths_of(options))
    with refused("the layer has a group of 4, and the projection none"):
        SelfAttention(tensor.both(options)[1], whole)
    with refused(r"\(2 of its 8 heads\)'s input projections must give 32 features of queries"):
        SelfAttention(tensor.both(options)[1], Projections(whole.inputs, own.output))
    with refused("4 groups spans all tokens, and cannot be split among 4 context ranks"):
        stream = JointStream(whole.inputs, input_norm=InputNorm(groups=4))
        JointAttention(context.both(JointOptions(HEADS, SIZE))[1], stream)

    layers, batches = self_attention(context, options), context.batches([6])
    x = context.normal(6, WIDTH)
    with refused("the layer has a group of 4, and the batch none"):
        layers[1](batches[0], x)
    with refused("the layer has none, and the batch a group of 4"):
        layers[0](batches[1], x[batches[1].own_rows])
    with refused(r"with the batch's [02] rows, got \[6, 64\]"):
        layers[1](batches[1], x)
    context.compare(layers, batches)


def test_all_ranks_refuse_alike_and_go_on(ranks):
    ranks.run(4, refuse)


def decode_with_a_death(group, kind, extent):
    trial = Trial(group, kind, "cpu")
    layers = self_attention(trial, Options(HEADS, SIZE, mask=Mask(extent)))
    trial.compare(layers, trial.batches([20]))
    torch.distributed.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        trial.compare(layers, trial.batches([20]))


@pytest.mark.parametrize(
    ("kind", "extent"), [("tensor", "causal"), ("context", "causal"), ("context", "all")]
)
def test_a_rank_that_dies_fails_the_others(ranks, kind, extent):
    outcomes = ranks.outcomes(4, decode_with_a_death, kind, extent)
    assert list(map(type, outcomes)) == [DeviceError, Died, DeviceError, DeviceError]


def decode_with_a_wrong_input(group):
    _exchanges._PATIENCE = datetime.timedelta(seconds=0.2)
    trial = Trial(group, "context", "cpu")
    layer, batch = self_attention(trial, Options(HEADS, SIZE))[1], trial.batches([20])[1]
    layer(batch, trial.normal(batch.rows + (group.rank == 1), WIDTH))


def test_no_rank_waits_for_one_that_refused(ranks):
    outcomes = ranks.outcomes(4, decode_with_a_wrong_input)
    assert list(map(type, outcomes)) == [DeviceError, InvalidArgument, DeviceError, DeviceError]
