"""Peak memory grows with a prompt only as its cache does, and not with a model's depth in the
commands that go block by block."""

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

SHORT, LONG = 8_000, 80_000
ONE_HEAD = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 64,
    "max_position_embeddings": LONG + 2,
    "eos_token_id": None,
}
CACHE_BYTES_A_TOKEN = 2 * 32 * 4
# Prints the process's peak so far, in kB, after a prompt of each length.
PROMPTS = r"""
import pathlib, re, sys
import narrowgauge

model = narrowgauge.load(sys.argv[1], device="cpu", threads=1)
for prompt in [[token % 64 for token in range(int(length))] for length in sys.argv[2:]]:
    model.generate(prompt, max_tokens=2)
    print(re.search(r"VmHWM:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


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


@pytest.mark.parametrize(
    ("settings", "cached_bytes"),
    [
        ({"model_type": "llama"}, CACHE_BYTES_A_TOKEN),
        ({"model_type": "mistral", "sliding_window": 64}, 0),
    ],
    ids=["full", "window"],
)
def test_a_long_prompt_takes_little_more_than_its_cache(tmp_path, settings, cached_bytes):
    checkpoints.write_random(tmp_path, ONE_HEAD | settings)
    line = [sys.executable, "-c", PROMPTS, str(tmp_path), str(SHORT), str(LONG)]
    short, long = map(int, subprocess.check_output(line, timeout=300).split())
    bytes_a_token = 1024 * (long - short) / (LONG - SHORT)
    # The margin holds copies of the token ids, but no row of hidden states, which has 128 bytes.
    assert cached_bytes / 2 <= bytes_a_token < cached_bytes + 100
