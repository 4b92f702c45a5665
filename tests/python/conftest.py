import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import checkpoints
import narrowgauge
from narrowgauge import _cli, _core
from ranks import Pool


@functools.cache
def _has_gpu():
    weight = narrowgauge.quantize(np.ones((1, 1), np.float32), "none")
    try:
        narrowgauge.Linear(weight, device="cuda")
    except narrowgauge.DeviceError:
        return False
    return True


def pytest_runtest_setup(item):
    required = os.environ.get("NARROWGAUGE_REQUIRE_GPU") == "1"
    if item.get_closest_marker("gpu") and not required and not _has_gpu():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a name in `checkpoints.TINY` to a folder, which must be left as it is."""

    @functools.cache
    def folder(name):
        return checkpoints.write_random(tmp_path_factory.mktemp(name), checkpoints.TINY[name])

    return folder


@pytest.fixture(scope="session")
def ranks():
    """Four processes on Gloo; see `ranks.Pool`."""
    with Pool() as pool:
        yield pool


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny Llama without a tokenizer, for a test to change."""
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture
def command():
    """Runs the command line in a process of its own, as a user would."""

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "narrowgauge", *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def in_process(monkeypatch, capsys):
    """Runs the command line in this process. Gives its status and what it printed."""
    monkeypatch.setattr(_cli.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["narrowgauge", *map(str, arguments)])
        return _cli.main(), capsys.readouterr()

    return run


@pytest.fixture
def verify(in_process):
    """Gives its status, its report and its last message."""

    def run(*arguments):
        status, printed = in_process("verify", "--json", *arguments)
        return status, json.loads(printed.out), printed.err.splitlines()[-1]

    return run


@pytest.fixture
def with_fault(monkeypatch, tmp_path):
    """Only the model under test gets the changed tensor, which stands for a faulty kernel."""

    def plant(name, change):
        load_model = _core.load_model

        def load_faulty(folder, options):
            faulty = shutil.copytree(folder, tmp_path / "faulty")
            checkpoints.change_tensor(faulty, name, change)
            return load_model(faulty, options)

        monkeypatch.setattr(_core, "load_model", load_faulty)

    return plant
