"""The plugin in a real vLLM. Without one these are skipped; test_vllm_intake.py needs none."""

import functools
import importlib.util
import json
import re

import numpy as np
import pytest
import torch

import narrowgauge
import oracles
import quantizing
import stored
import vllm_models
import vllm_runner

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
needs_avx512_on_x86 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "AVX2" and not torch.cuda.is_available(),
    reason="vLLM has no 4-bit product or FP8 cache of its own for AVX2",
)

WEIGHT_ONLY = {"additional_config": {"narrowgauge": {"weight_only": True}}}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
COMPILED = {"enforce_eager": False}
# vLLM's own kernel for CPUs takes heads to be contiguous, which those of latent attention are not.
PLAIN_ROTATION = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
# With AMX, vLLM would choose a latent attention that takes only bfloat16.
PLAIN_LATENT = {} if torch.cuda.is_available() else {"attention_config": {"backend": "CPU_MLA"}}

# A job is a checkpoint, the number of ranks, and arguments for vLLM.
AS_TWIN = {
    "awq": ("awq", 1, {}),
    "awq-compiled": ("awq", 1, COMPILED),
    "awq-split": ("awq", 2, {}),
    "merged-in-the-file": ("awq-phi3", 2, {}),
    "heads-reordered-by-vllm": ("awq-falcon", 2, {}),
    "unlike-parts": ("gptq-unlike", 2, {}),
    "pre-quant-scales": ("smoothed", 2, {}),
    "split-block": ("fp8-split-block", 2, WEIGHT_ONLY),
    "nvfp4-weights": ("nvfp4", 2, WEIGHT_ONLY),
    "own-with-head": ("own-w4a16", 2, {}),
    "moe-awq": ("moe-awq", 1, {}),
    "moe-awq-compiled": ("moe-awq", 1, COMPILED),
    "moe-awq-split": ("moe-awq", 2, {}),
    "moe-latent": ("moe-latent", 2, WEIGHT_ONLY | PLAIN_ROTATION | PLAIN_LATENT),
    "moe-act-order": ("moe-gptq", 2, {}),
    "moe-expert-parallel": ("moe-nvfp4", 2, WEIGHT_ONLY | EXPERT_PARALLEL),
}
WITH_ACTIVATIONS = {
    "fp8": ("fp8", 1, {}),
    "nvfp4": ("nvfp4", 1, {}),
    "own-qserve": ("own-qserve", 1, {}),
    # Our own model takes each prompt alone, so the scale of its tensor is that of the token.
    "tensor-scale-in-a-batch": ("own-fp8-tensor", 1, {}),
    "fp8-static": ("fp8-static", 2, {}),
    "fp8-blocks": ("fp8-blocks", 2, {}),
    "nvfp4-split": ("nvfp4", 2, {}),
    "own-mxfp4": ("own-mxfp4", 2, {}),
    "moe-fp8": ("moe-fp8", 2, EXPERT_PARALLEL),
    "moe-own-nvfp4": ("moe-own-nvfp4", 2, {}),
}
REFUSED = {
    "dummy": (("awq", 1, {"load_format": "dummy"}), "has not loaded .*_proj.qweight"),
    "gpt-oss": (("moe-gpt-oss", 1, {}), "use swigluoai, but inside vLLM"),
    "cut-activations": (("fp8-split-block", 2, {}), "inputs cannot be split .* blocks of 128"),
}
JOBS = {
    **AS_TWIN,
    **WITH_ACTIVATIONS,
    "bfloat16": ("moe-awq", 1, {"dtype": "bfloat16"}),
    "reloaded": ("moe-awq", 2, {"reload_first": True}),
    "fp8-cache": ("nvfp4", 1, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
    "not-asked": ("own-defaults", 1, {"dtype": "bfloat16", "quantization": None}),
    **{name: job for name, (job, _) in REFUSED.items()},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return vllm_models.Folders(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def outcome(folders):
    @functools.cache
    def run_all(ranks):
        jobs = {
            name: {"model": str(folders.twins(checkpoint)[0]), **arguments}
            for name, (checkpoint, count, arguments) in JOBS.items()
            if count == ranks
        }
        path = folders.root / f"jobs-{ranks}.json"
        path.write_text(json.dumps(jobs))
        vllm_runner.start(path, ranks)

    def of(name):
        run_all(JOBS[name][1])
        return json.loads((folders.root / f"{name}.json").read_text())

    return of


@pytest.fixture
def result(outcome):
    def of(name):
        found = outcome(name)
        assert "error" not in found, found["traceback"]
        return found

    return of


def centred(scores):
    """Logits and log-probabilities differ by a constant in each row."""
    scores = oracles.as_float64(scores)
    return scores - scores.mean(-1, keepdims=True)


def error_against(twin, found):
    expected = oracles.logits(oracles.load(twin), found["tokens"][:-1])
    return oracles.relative_error(centred(found["logprobs"]), centred(expected))


@pytest.mark.parametrize("name", AS_TWIN)
def test_prompt_and_generation_match_transformers_on_the_same_values(result, folders, name):
    assert error_against(folders.twins(JOBS[name][0])[1], result(name)) < 2e-5


@pytest.mark.parametrize("name", WITH_ACTIVATIONS)
def test_activations_are_quantized_as_in_our_own_model(result, folders, name):
    """The median, as the last bit of a sum can tip one code of some prompt."""
    model = narrowgauge.load(folders.twins(JOBS[name][0])[0], device="cpu", dtype="float32")
    errors = [
        oracles.relative_error(centred(actual), centred(model.logits([token])[0]))
        for token, actual in zip(vllm_runner.PROMPT, result(name)["singles"], strict=True)
    ]
    assert np.median(errors) < 2e-5


def assert_as_close_as_transformers_in_bfloat16(twin, found):
    exact, rounded = (
        centred(oracles.logits(oracles.load(twin, dtype), found["tokens"][:-1]))
        for dtype in (torch.float32, torch.bfloat16)
    )

    def typical_error(actual):
        return np.median([oracles.relative_error(*row) for row in zip(actual, exact, strict=True)])

    assert typical_error(centred(found["logprobs"])) < 2 * typical_error(rounded)


@pytest.mark.parametrize("name", ["bfloat16", pytest.param("not-asked", marks=needs_avx512_on_x86)])
def test_bfloat16(result, folders, name):
    assert_as_close_as_transformers_in_bfloat16(folders.twins(JOBS[name][0])[1], result(name))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", ["own-w4a16", "moe-awq"])
def test_compiled_and_captured_on_a_gpu(folders, checkpoint, tmp_path):
    folder, twin = folders.twins(checkpoint)
    job = {"model": str(folder), "dtype": "bfloat16", **COMPILED}
    (tmp_path / "jobs.json").write_text(json.dumps({"captured": job}))
    vllm_runner.start(tmp_path / "jobs.json", ranks=1)
    found = json.loads((tmp_path / "captured.json").read_text())
    assert "error" not in found, found["traceback"]
    assert "cuda" in found["devices"]
    assert_as_close_as_transformers_in_bfloat16(twin, found)


def test_torch_holds_the_packed_weights_and_nothing_else_of_them(result):
    def packed(found):
        return sum(size for name, size in found["bytes"].items() if ".packed_" in name)

    whole, split = result("moe-awq"), result("moe-awq-split")
    weights = 2 * (7 * 3 * 64 * 128 + 128 * (128 + 64 + 64 + 128))
    assert weights / 2 < packed(whole) < weights
    assert packed(split) < 0.6 * packed(whole)
    assert [name for name in whole["parameters"] if re.search("_proj|w13_|w2_", name)] == []


@needs_avx512_on_x86
def test_an_fp8_cache_gets_the_checkpoints_scales(result):
    assert result("fp8-cache")["key_scales"] == [vllm_models.KV_SCALE] * 2


@needs_avx512_on_x86
def test_without_the_option_vllm_runs_our_negative_scales_itself(result, folders):
    tensors = quantizing.tensors_in(folders.twins("own-defaults")[0])
    assert tensors["model.layers.0.mlp.up_proj.weight_scale"].min() < 0
    assert not any(".packed_" in name for name in result("not-asked")["bytes"])


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_their_cause(outcome, name):
    assert re.search(REFUSED[name][1], outcome(name)["error"])


def test_an_engine_goes_on_after_it_has_refused_a_reload(result):
    assert "cannot reload its weights" in result("reloaded")["reload_refusal"]
    assert result("reloaded")["logprobs"] == result("moe-awq-split")["logprobs"]


@pytest.fixture
def config_for(tmp_path, monkeypatch):
    """The plugin's config for some AWQ modules, with which to build single layers."""
    for name, value in vllm_runner.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from vllm.config import VllmConfig, set_current_vllm_config

    from narrowgauge.vllm._config import NarrowgaugeConfig

    def make(modules):
        config = NarrowgaugeConfig()
        config.maybe_update_config(str(stored.write(tmp_path, stored.AWQ, modules)))
        return config

    with set_current_vllm_config(VllmConfig()):
        yield make


def test_a_module_may_fill_several_shards_of_a_layer(config_for):
    modules = {"qkv": vllm_models.awq("qkv", 56, 64), "z": vllm_models.awq("z", 24, 64)}
    config = config_for(modules)
    config.packed_modules_mapping = {"qkvz": ["qkv", "z"]}
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    layer = MergedColumnParallelLinear(
        64, [8, 16, 32, 24], bias=False, quant_config=config, prefix="qkvz", disable_tp=True
    )
    for name, shards in {"z": 3, "qkv": (0, 1, 2)}.items():
        for suffix, tensor in modules[name].tensors.items():
            parameter = getattr(layer, suffix[1:])
            parameter.weight_loader(parameter, torch.as_tensor(tensor), shards)
    layer.quant_method.process_weights_after_loading(layer)
    expected = np.concatenate([module.values for module in modules.values()])
    y, _ = layer(torch.eye(64, device=layer.weight.device))
    assert oracles.relative_error(y.T, expected) < 1e-6


def test_a_reload_is_refused_before_it_writes(config_for):
    config = config_for({"proj": vllm_models.awq("proj", 64, 64)})
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    layer = ReplicatedLinear(64, 64, quant_config=config, prefix="proj", disable_tp=True)
    layer.bias.data.zero_()
    with pytest.raises(narrowgauge.InvalidArgument, match="cannot reload its weights"):
        reload_weights(
            get_current_vllm_config(),
            layer,
            weights_iterator=[("bias", torch.ones(64))],
            weights_path=None,
            is_checkpoint_format=False,
        )
    assert not layer.bias.any()


def test_a_quantized_embedding_is_refused(config_for):
    config = config_for({"embed": vllm_models.awq("embed", 64, 64)})
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    with pytest.raises(narrowgauge.InvalidArgument, match='"embed" is quantized, but is an embed'):
        VocabParallelEmbedding(64, 64, quant_config=config, prefix="embed", disable_tp=True)
