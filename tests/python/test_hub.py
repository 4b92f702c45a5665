"""What is asked of the hub, with a folder in its place."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest

import checkpoints
import narrowgauge
from narrowgauge._locate import find_model

INDEX = "model.safetensors.index.json"


class NotOnTheHub(huggingface_hub.errors.RemoteEntryNotFoundError):
    def __init__(self):
        """There is no HTTP response to keep."""


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Serves a folder under any name, and returns the one that its files arrive in."""

    def serve(repository):
        snapshot = tmp_path / "snapshot"
        snapshot.mkdir()

        def snapshot_download(name, allow_patterns, **_):
            for path in repository.iterdir():
                if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
            return str(snapshot)

        def hf_hub_download(name, file, **_):
            if not (repository / file).exists():
                raise NotOnTheHub
            return shutil.copy(repository / file, snapshot)

        def list_repo_files(name, **_):
            return [path.name for path in repository.iterdir()]

        monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
        return snapshot

    return serve


def test_takes_only_the_files_that_it_needs(tmp_path, download):
    repository = tmp_path / "repository"
    checkpoints.write_random(repository, checkpoints.TINY["llama"], max_shard_size="200KB")
    needed = {path.name for path in repository.iterdir()}
    for surplus in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors", "modeling.py"):
        (repository / surplus).touch()
    snapshot = download(repository)
    narrowgauge.load("someone/model", device="cpu")
    assert {path.name for path in snapshot.iterdir()} == needed


def test_refuses_an_unknown_architecture_before_the_weights(folder, download):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    snapshot = download(folder)
    with pytest.raises(narrowgauge.CheckpointError, match="mamba"):
        narrowgauge.load("someone/model")
    assert not (snapshot / "model.safetensors").exists()


def test_takes_only_the_configs_on_request(folder, download):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    for name in ("hf_quant_config.json", "quantize_config.json", "quant_config.json"):
        (folder / name).write_text('{"quant_algo": "FP8"}')
    download(folder)
    snapshot = find_model("someone/model", None, purpose="inspect")
    assert {path.name for path in snapshot.iterdir()} == {p.name for p in folder.glob("*.json")}


def test_converts_a_model_whose_settings_do_not_run(folder, download):
    config = {"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 64}}
    (folder / "config.json").write_text(json.dumps(config))
    download(folder)
    assert (find_model("someone/model", None, purpose="convert") / "model.safetensors").exists()


def test_refuses_an_unknown_quantization_before_the_weights(folder, download):
    config = {"quantization_config": {"quant_method": "hqq"}}
    (folder / "config.json").write_text(json.dumps(config))
    snapshot = download(folder)
    with pytest.raises(narrowgauge.CheckpointError, match="hqq"):
        find_model("someone/model", None, purpose="convert")
    assert not (snapshot / "model.safetensors").exists()


def test_takes_the_only_weights_under_any_name(folder, download):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    download(folder)
    assert (find_model("someone/model", None) / "gptq_model-4bit-128g.safetensors").exists()


def test_a_single_file_wins_over_a_stale_index(folder, download):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": "model-1-of-9.safetensors"}}))
    download(folder)
    assert narrowgauge.load("someone/model", device="cpu").logits([1]).shape == (1, 211)


def test_names_a_missing_shard(folder, download):
    shards = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").rename(folder / shards["a"])
    download(folder)
    with pytest.raises(narrowgauge.CheckpointError, match="has no model-2-of-2"):
        narrowgauge.load("someone/model")


@pytest.mark.parametrize("file", ["../a.safetensors", "/a.safetensors", "pytorch_model.bin", None])
def test_fetches_nothing_but_safetensors_of_the_model(folder, download, file):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))
    download(folder)
    with pytest.raises(narrowgauge.CheckpointError, match=r"index\.json.*lm_head\.weight.*inside"):
        narrowgauge.load("someone/model")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://huggingface.co/someone/model-1.5", "someone/model-1.5"),
        ("https://huggingface.co/someone/model/blob/main/config.json", "someone/model"),
        ("https://hf.co/someone/model?library=transformers", "someone/model"),
        ("huggingface.co/model/tree/main", "model"),
    ],
)
def test_a_pasted_url_is_answered_with_the_name(folder, download, url, name):
    download(folder)
    with pytest.raises(narrowgauge.CheckpointError) as error:
        narrowgauge.load(url)
    assert str(error.value) == f"{url} is a URL; give the model's name instead: {name}"


def test_an_adapter_beside_the_model_draws_a_warning(folder, download):
    (folder / "adapter_config.json").write_text("{}")
    download(folder)
    with pytest.warns(UserWarning, match="the adapter is not applied"):
        narrowgauge.load("someone/model", device="cpu")
