"""llama.cpp as a peer of `bench model`. A script stands in for `llama-bench`."""

import json
import shlex
import sys

import numpy as np
import pytest

import checkpoints
from narrowgauge import _cli

gguf = pytest.importorskip("gguf")

# GGUF's blocks have 32 weights, and cannot be short.
CONFIG = {**checkpoints.TINY["llama"], "intermediate_size": 224}
STAND_IN = """
import json, shutil, sys

kept, *words = sys.argv[1:]
flags = dict(zip(words[::2], words[1::2]))
shutil.copy(flags["--model"], kept)
prompt, steps = int(flags["--n-prompt"]), int(flags["--n-gen"])
print(json.dumps([{"samples_ts": [1, tokens, 1000]} for tokens in (prompt, steps)]))
"""


@pytest.fixture
def peer(tmp_path, capsys):
    folder = checkpoints.write_random(tmp_path, CONFIG)

    def run(command, *flags):
        line = [
            *("bench", "model", str(folder), "--device=cpu", "--json"),
            *("--prompt-tokens=8", "--tokens=2", "--repeats=1"),
            f"--llama-bench={shlex.join(map(str, command))}",
        ]
        arguments = _cli._parser().parse_args([*line, *flags])
        arguments.command(arguments)
        return json.loads(capsys.readouterr().out)["peers"]["llama.cpp"]

    return run


def test_it_gets_the_same_work_on_matrices_of_the_same_shape_and_width(peer, tmp_path):
    kept = tmp_path / "kept.gguf"
    speed = peer([sys.executable, "-c", STAND_IN, kept], "--scheme=w4a16", "--head-scheme=w8a16")
    assert speed == {"prompt_tokens_per_second": 8, "generated_tokens_per_second": 2}

    hidden = CONFIG["hidden_size"]
    last_down = f"blk.{CONFIG['num_hidden_layers'] - 1}.ffn_down.weight"
    tensors = {each.name: each for each in gguf.GGUFReader(kept).tensors}
    for name, kind, shape in [
        (last_down, "Q4_0", (hidden, CONFIG["intermediate_size"])),
        ("output.weight", "Q8_0", (CONFIG["vocab_size"], hidden)),
    ]:
        values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        assert (tensors[name].tensor_type.name, values.shape) == (kind, shape)
        assert np.std(values) * shape[1] ** 0.5 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("command", "flags", "refusal"),
    [
        (["no-such-llama-bench"], [], "no-such-llama-bench was not found"),
        ([sys.executable, "-c", "raise SystemExit('loading\\nno memory')"], [], "no memory"),
        ([sys.executable], ["--batch=2"], "llama-bench runs one sequence"),
    ],
)
def test_without_it_our_figures_stand(peer, command, flags, refusal):
    assert peer(command, *flags) == {"refusal": refusal}
