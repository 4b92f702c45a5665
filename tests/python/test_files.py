"""A model's folder as people have it: linked, saved by other tools, or damaged."""

import json
import os

import numpy as np
import pytest

import checkpoints
import narrowgauge
from test_text import write_tokenizer

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def folder(tmp_path):
    """Holds every kind of file that is read."""
    folder = tmp_path / "model"
    settings = {**checkpoints.TINY["llama"], "vocab_size": 300}
    checkpoints.write_random(folder, settings, max_shard_size="600KB")
    write_tokenizer(folder)
    (folder / "special_tokens_map.json").write_text('{"unk_token": "<unk>"}')
    (folder / "chat_template.jinja").write_text("{{ unk_token }}\n{{ messages[0].content }}")
    return folder


def answer(folder):
    model = narrowgauge.load(folder, device="cpu")
    return model.logits(model.stream("why").prompt_tokens)


def link_as_a_hub_cache_does(folder):
    blobs = folder.with_name("blobs")
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def save_on_windows(folder):
    for name in TEXT_FILES:
        path = folder / name
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")


def add_odd_values(folder):
    odd = {"time_step_limit": [0.0, float("inf")], "loss": float("nan")}
    absent = dict.fromkeys(["rope_scaling", "quantization_config", "chat_template", "pad_token"])
    for name in TEXT_FILES:
        if name.endswith(".json") and name != "tokenizer.json":
            path = folder / name
            path.write_text(json.dumps({**json.loads(path.read_text()), **odd, **absent}))


@pytest.mark.parametrize("change", [link_as_a_hub_cache_does, save_on_windows, add_odd_values])
def test_gives_the_same_result(folder, change):
    expected = answer(folder)
    change(folder)
    np.testing.assert_array_equal(answer(folder), expected)


def write_200_megabytes(path):
    with path.open("wb") as file:
        file.truncate(200_000_000)


DAMAGE = {
    "Git LFS pointer": lambda path: path.write_text(LFS_POINTER),
    "No such file": lambda path: path.symlink_to("../blobs/evicted"),
    "not a regular file": os.mkfifo,
    "UTF-8": lambda path: path.write_text("{}", "utf-16"),
    "limit of 100000000": write_200_megabytes,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_named_with_the_cause(folder, cause):
    only_text = cause in ("UTF-8", "limit of 100000000")
    for name in TEXT_FILES if only_text else [*TEXT_FILES, SHARD]:
        path = folder / name
        sound = path.rename(folder.with_name("sound"))
        DAMAGE[cause](path)
        with pytest.raises(narrowgauge.CheckpointError, match=f"/{name}: .*{cause}"):
            answer(folder)
        sound.replace(path)


def test_deep_json_is_refused(folder):
    (folder / "tokenizer_config.json").write_text("[" * 1_000_000)
    with pytest.raises(narrowgauge.CheckpointError, match=r"tokenizer_config\.json"):
        answer(folder)
