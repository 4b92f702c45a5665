"""What is asked of the hub, with a folder in its place."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest

import checkpoints
import narrowgauge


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
            return shutil.copy(repository / file, snapshot)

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
