"""Commands that go through a model block by block need no more memory for a deeper one."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import checkpoints
import quantizing

SHALLOW, DEEP = 2, 26
WIDE = {**checkpoints.TINY["llama"], "hidden_size": 384, "intermediate_size": 512}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def write(layers):
        folder = tmp_path_factory.mktemp(f"depth-{layers}")
        checkpoints.write_random(folder, {**WIDE, "num_hidden_layers": layers})
        return quantizing.add_text(folder)

    return write(SHALLOW), write(DEEP)


def peak_bytes(*arguments):
    """Of the process's own memory, "Anon", and of the mapped pages of files, "File"."""
    line = [sys.executable, "-m", "narrowgauge", *map(str, arguments), "--device", "cpu"]
    peaks = {}
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for kind, kilobytes in re.findall(r"Rss(\w+):\s+(\d+)", status):
                peaks[kind] = max(peaks.get(kind, 0), 1024 * int(kilobytes))
            time.sleep(0.005)
    assert process.returncode == 0
    return peaks


def assert_depth_is_free(models, arguments_for):
    shallow, deep = (peak_bytes(*arguments_for(folder)) for folder in models)
    small, large = ((folder / "model.safetensors").stat().st_size for folder in models)
    # Keeping even the 4-bit codes of the further blocks would take an eighth of their fp32 size.
    assert deep["Anon"] - shallow["Anon"] < (large - small) / 16
    # Linux also maps the neighbours of a page that is read, and those outlast their tensor.
    assert deep["File"] - shallow["File"] < (large - small) / 2


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_quantize(models, tmp_path, method):
    def arguments_for(folder):
        flags = ("--scheme", "w4a16", "--method", method, *quantizing.calibration(folder))
        return "quantize", folder, "-o", tmp_path / folder.name, *flags

    assert_depth_is_free(models, arguments_for)


def test_eval(models):
    def arguments_for(folder):
        flags = ("--scheme", "w4a16", "--text", folder / "text", "--seq-len", quantizing.LENGTH)
        return "eval", folder, "--against", folder, "--layers", *flags

    assert_depth_is_free(models, arguments_for)
