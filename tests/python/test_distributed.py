import contextlib
import datetime
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch.distributed

from narrowgauge import DeviceError, InvalidArgument, _arrays, _exchanges, load
from narrowgauge.distributed import Group, Parallel, in_step
from ranks import Died


def exchange(group, name, *arrays):
    getattr(group._exchanges, name)(*map(_arrays.view, arrays), 0)
    return arrays[-1].tolist()


def exchange_all(group):
    own = np.arange(group.ranks, dtype=np.uint8) + 10 * group.rank
    return (
        exchange(group, "all_reduce", own.astype(ml_dtypes.bfloat16)),
        exchange(group, "all_gather", own[:1], np.empty_like(own)),
        exchange(group, "all_to_all", own, np.empty_like(own)),
    )


@pytest.mark.parametrize("count", [1, 2, 4])
def test_exchanges_work_in_the_callers_memory(ranks, count):
    sent = np.arange(count) + 10 * np.arange(count)[:, None]
    for rank, (sums, gathered, received) in enumerate(ranks.run(count, exchange_all)):
        assert sums == sent.sum(0).tolist()
        assert gathered == sent[:, 0].tolist()
        assert received == sent[:, rank].tolist()


def reduce_with_a_death(group):
    exchange(group, "all_reduce", np.ones(1024, np.float32))
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    exchange(group, "all_reduce", np.ones(1024, np.float32))


def test_a_death_reaches_the_ranks_that_are_not_its_neighbours(ranks):
    outcomes = ranks.outcomes(4, reduce_with_a_death)
    assert list(map(type, outcomes)) == [DeviceError, Died, DeviceError, DeviceError]


def run_a_model_with_a_death(group, folder, kind):
    model = load(folder, device="cpu", parallel=Parallel(**{kind: group}))
    model.logits([1, 5, 9, 2, 6])
    torch.distributed.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    model.logits([1, 5, 9, 2, 6])


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_a_death_fails_a_model_on_the_other_ranks(ranks, tiny, kind):
    outcomes = ranks.outcomes(4, run_a_model_with_a_death, tiny("llama-biases"), kind)
    assert list(map(type, outcomes)) == [DeviceError, Died, DeviceError, DeviceError]


def fail_on(group, failing):
    if len(failing) < group.ranks:
        _exchanges._PATIENCE = datetime.timedelta(seconds=0.2)
    with contextlib.suppress(InvalidArgument), in_step(Parallel(tensor=group)):
        if group.rank in failing:
            raise InvalidArgument("refused")
        exchange(group, "all_reduce", np.ones(1, np.float32))
    return exchange(group, "all_reduce", np.ones(1, np.float32))


def test_a_group_outlasts_a_refusal_of_all_ranks(ranks):
    assert ranks.run(4, fail_on, range(4)) == [[4]] * 4


def test_a_refusal_of_some_ranks_fails_all_rather_than_mixing_up_calls(ranks):
    assert list(map(type, ranks.outcomes(4, fail_on, [0, 2]))) == [DeviceError] * 4


def test_groups_are_checked():
    with pytest.raises(InvalidArgument, match="init_process_group"):
        Group()
    with pytest.raises(InvalidArgument, match="tensor must be a Group, but is a int"):
        Parallel(tensor=2)._native()


def test_torch_is_not_imported_without_a_group():
    code = "import sys, narrowgauge.distributed; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
