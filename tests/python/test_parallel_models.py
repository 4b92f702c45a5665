"""Whole models on real processes, against one process."""

import functools
import os
import re
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import families
import mixture_families
import narrowgauge
import splits
import stored
from narrowgauge import _launch
from oracles import SCHEMES
from splits import REORDERED, assert_all_match
from stored import Integers
from test_adapted_models import train
from test_cached_models import calibrated
from test_mixture_checkpoints import MXFP4, mxfp4_stack, quantized_stacks
from test_text import write_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel.py"

_LLAMA = checkpoints.TINY["llama"]
DENSE = {
    # Six heads and two key-value heads: on four ranks, both uneven and fewer than the ranks.
    "llama-biases": checkpoints.TINY["llama-biases"],
    "llama3-rope": checkpoints.TINY["llama3-rope"],
    "smollm": {**_LLAMA, "hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3},
    "gpt2": {**checkpoints.TINY["gpt2"], "n_head": 6},
    "phi3": {**families.CONFIGS["phi3"], "num_attention_heads": 4},
    **{name: families.CONFIGS[name] for name in ("mistral", "qwen2", "qwen3", "gemma2", "gemma3")},
}
MIXTURES = {
    "qwen2-moe": mixture_families.CONFIGS["qwen2"],
    "qwen3-moe": mixture_families.CONFIGS["qwen3"],
    **{
        name: mixture_families.CONFIGS[name]
        for name in ("mixtral", "deepseek-v2-lite", "deepseek-v3", "deepseek-v3-odd", "gpt-oss")
    },
}
OTHERS = {
    # Four ranks can each have whole groups of 128.
    "wide": {
        **_LLAMA,
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "intermediate_size": 640,
        "num_attention_heads": 4,
        "head_dim": 128,
    },
    "long": {**families.CONFIGS["mistral-mixed"], "max_position_embeddings": 800},
    "texts": {**_LLAMA, "vocab_size": 285, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder(name):
        place = tmp_path_factory.mktemp(name)
        if name in MIXTURES:
            return mixture_families.write(place, MIXTURES[name])
        return families.write(place, (DENSE | OTHERS)[name])

    return folder


@pytest.mark.parametrize(
    ("count", "kind"), [(2, "tensor"), (4, "tensor"), (2, "context"), (4, "context")]
)
def test_every_family_matches_one_process(ranks, model, count, kind):
    names = DENSE | MIXTURES if count == 4 else ("smollm", "gpt2", "deepseek-v3", "gpt-oss")
    folders = {name: model(name) for name in names}
    assert_all_match(ranks.run(count, splits.compare_models, kind, folders))


@pytest.mark.parametrize(("count", "kind"), [(2, "expert"), (4, "expert"), (2, "tensor+expert")])
def test_every_family_with_experts_matches_one_process(ranks, model, count, kind):
    names = MIXTURES if count == 4 else ("qwen2-moe", "deepseek-v3")
    folders = {name: model(name) for name in names}
    assert_all_match(ranks.run(count, splits.compare_models, kind, folders))


@pytest.mark.parametrize(
    ("numbers", "most_weights"),
    [
        ({"tensor_parallel": 2, "expert_parallel": 2}, 0.5),
        ({"tensor_parallel": 4, "expert_parallel": 4}, 0.5),
        ({"tensor_parallel": 2, "context_parallel": 2}, 0.7),
        ({"expert_parallel": 2, "context_parallel": 2}, 0.8),
    ],
)
def test_numbers_of_ranks_make_a_grid(ranks, model, numbers, most_weights):
    for name in ("deepseek-v3", "gpt-oss"):
        results, shares = zip(*ranks.run(4, splits.by_numbers, model(name), **numbers), strict=True)
        assert_all_match(results)
        assert max(shares) < most_weights


def assert_same_codes(results):
    """A last bit now and then tips a code of the activations. Other scales change every text."""
    for errors in results:
        for name, of_texts in errors.items():
            assert np.median(of_texts) < REORDERED, name
            assert max(of_texts) < 0.2, name


@pytest.mark.parametrize("count", [2, 4])
def test_quantizing_while_loading_gives_the_weights_and_activations_of_one(ranks, model, count):
    cases = {name: (model("wide"), {"scheme": name, "head_scheme": name}) for name in SCHEMES}
    for name in ("w4a16", "w8a8-fp8-tensor", "nvfp4"):
        cases[f"{name} of modules that hold several"] = model("phi3"), {"scheme": name}
    cases["w4a16 of modules that hold several"][1]["group_size"] = 32
    cases["heads that end inside a group"] = model("smollm"), {"scheme": "w4a16", "group_size": 64}
    cases["experts"] = model("deepseek-v3"), {"scheme": "w8a8-int8"}
    cases["a tied head"] = model("texts"), {"head_scheme": "w8a16"}
    assert_same_codes(ranks.run(count, splits.short_text_errors, "tensor", cases))


def integers(layout, **options):
    def make(name, n, k):
        return layout(Integers.random(n, k, seed=zlib.crc32(name.encode()), **options))

    return make


def stored_formats():
    ranged = {"group_size": 32, "symmetric": False}
    return {
        "act-order": (stored.GPTQ | {"desc_act": True}, integers(stored.gptq, act_order=True)),
        "gptq-3": (stored.GPTQ | {"bits": 3}, integers(stored.gptq, bits=3)),
        "awq": (stored.AWQ, integers(stored.awq)),
        "compressed": (
            stored.compressed_config({"num_bits": 8, **ranged}),
            integers(stored.compressed, bits=8),
        ),
        "modelopt": (
            stored.modelopt_config("W4A16_AWQ", group_size=32),
            integers(stored.modelopt_int4, symmetric=True),
        ),
        "blocks": (
            stored.FP8 | {"weight_block_size": [128, 128]},
            lambda _, n, k: stored.fp8(n, k, (128, 128), ".weight_scale_inv"),
        ),
        "qserve": (None, lambda _, n, k: stored.qserve(n, k)),
    }


@pytest.fixture(scope="module")
def quantized(model, tmp_path_factory):
    def write(source, name):
        folder = tmp_path_factory.mktemp(name)
        return stored.write_twins(model(source), folder, *stored_formats()[name])[0], {}

    cases = {name: write("wide", name) for name in stored_formats()}
    # Their heads end inside words and groups.
    cases |= {f"{name} of 96": write("qwen3", name) for name in ("awq", "compressed")}
    cases["act-order experts"] = write("qwen3-moe", "act-order")
    return cases


@pytest.mark.parametrize("count", [2, 4])
def test_quantized_checkpoints_match_one_process(ranks, quantized, count):
    assert_same_codes(ranks.run(count, splits.short_text_errors, "tensor", quantized))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", ["expert", "context"])
def test_the_other_kinds_keep_quantized_products_whole(ranks, model, quantized, kind, count):
    names = ("w8a8-int8", "w8a8-fp8-block", "mxfp4", "nvfp4")
    cases = {name: (model("deepseek-v3"), {"scheme": name}) for name in names}
    cases["act-order"] = quantized["act-order experts"]
    assert_same_codes(ranks.run(count, splits.short_text_errors, kind, cases))


def test_quantized_experts_match_one_process(ranks, model, quantized, tmp_path):
    stacks, _ = quantized_stacks(model("gpt-oss"), tmp_path, MXFP4, mxfp4_stack)
    cases = {"stacks": (stacks, {}), "act-order": quantized["act-order experts"]}
    for kind in ("tensor", "expert"):
        assert_same_codes(ranks.run(4, splits.short_text_errors, kind, cases))


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_quantized_caches_and_adapters_follow_the_split(ranks, model, kind, tmp_path):
    dora = {"use_dora": True, "target_modules": ["qkv_proj", "gate_up_proj"]}
    latent = {"target_modules": ["q_b_proj", "kv_b_proj", "o_proj"]}
    adapters = {"llama-biases": {}, "phi3": dora, "deepseek-v3": latent}
    cases = {
        name: (model(name), {"adapter": train(model(name), tmp_path / name, **settings)})
        for name, settings in adapters.items()
    }
    cases["by token"] = model("qwen3"), {"kv_cache": "int8"}
    cases["by head"] = calibrated(model("qwen3"), tmp_path / "scaled", "fp8"), {"kv_cache": "fp8"}
    assert_same_codes(ranks.run(4, splits.short_text_errors, kind, cases))


@pytest.mark.parametrize("kind", ["tensor", "context", "tensor/context"])
def test_ranks_sample_alike_without_a_seed_and_take_beams_and_drafts(ranks, model, kind):
    samples = ranks.run(4 if "/" in kind else 2, splits.searches, kind, model("long"))
    assert all(sample == samples[0] for sample in samples)


def test_a_rank_never_looks_at_the_others_weights(ranks, model, tmp_path):
    """The second rank's are not finite, which the first would refuse as it does."""
    folder = stored.write(tmp_path, None, {}, None, stored.tensors_in(model("wide")))
    (folder / "config.json").write_text((model("wide") / "config.json").read_text())

    def poison(tensor):
        tensor[-1, -1] = float("nan")
        return tensor

    checkpoints.change_tensor(folder, "model.layers.0.mlp.down_proj.weight", poison)
    first, second = ranks.outcomes(2, splits.load_split, "tensor", folder)
    assert first is None
    assert isinstance(second, narrowgauge.CheckpointError)
    assert "down_proj" in str(second)


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("tensor", "three", {}, "cannot split 3 query heads and 3 key-value heads among 4 ranks"),
        ("context", "three", {}, "context parallel: cannot split 3 query heads .* among 4 ranks"),
        ("tensor/context", "three", {}, "in one of 2 tensor ranks: cannot split 1 query heads"),
        ("tensor", "qwen2", {"scheme": "w4a16"}, "down_proj: cannot split 200 in .* 128 among 4"),
        ("tensor", "qwen2", {"scheme": "w8a8-fp8-block"}, "96 inputs, .* of 128, .* begin at 32"),
        ("expert", "qwen2", {}, "this qwen2 model has no experts to split among 4 ranks"),
        ("context", "qwen2", {"scheme": "w8a8-fp8-tensor"}, "one scale over all tokens"),
        ("tensor+context", "qwen2", {}, "cannot also be the group that splits the weights"),
    ],
)
def test_every_rank_refuses_a_split_that_cannot_be_made(
    ranks, model, tiny, kind, name, options, message
):
    folder = tiny("gpt2") if name == "three" else model(name)
    for refusal in ranks.run(4, splits.refusal, kind, folder, **options):
        assert re.search(message, refusal)


def test_dora_on_split_inputs_is_refused(ranks, model, tmp_path):
    adapter = train(model("qwen2"), tmp_path, use_dora=True, target_modules=["o_proj"])
    for refusal in ranks.run(2, splits.refusal, "tensor", model("qwen2"), adapter=adapter):
        assert "o_proj, as DoRA needs whole rows" in refusal


def test_without_a_launcher_one_rank_runs_and_more_are_refused(tiny):
    assert narrowgauge.load(tiny("llama"), device="cpu", tensor_parallel=1).logits([1]).any()
    with pytest.raises(
        narrowgauge.InvalidArgument, match=r"needs 2 or 4 processes, .* is 1; .*run"
    ):
        narrowgauge.load(tiny("llama"), tensor_parallel=2, expert_parallel=2)
    with pytest.raises(narrowgauge.InvalidArgument, match="context_parallel"):
        narrowgauge.load(tiny("llama"), context_parallel=0)


@pytest.mark.parametrize(
    ("device", "cards", "expected"),
    [("auto", 0, "cpu"), ("auto", 4, "cuda:3"), ("cuda", 2, "cuda:1"), ("cuda:2", 4, "cuda:2")],
)
def test_the_fourth_rank_takes_its_own_card_or_shares_one(monkeypatch, device, cards, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: cards)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert _launch._own_device(device).name == expected


@pytest.mark.parametrize(("cards", "expected"), [("abcd", "nccl"), ("abca", "gloo")])
def test_ranks_exchange_on_nccl_unless_two_share_a_card(ranks, cards, expected):
    assert ranks.run(4, splits.backend_for_cards, cards) == [expected] * 4


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    result = subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def speaking(model):
    write_tokenizer(model("texts"))
    return model("texts")


@pytest.mark.parametrize(
    ("device", "processes"),
    [
        ("cpu", 2),
        pytest.param("cuda", 2, marks=pytest.mark.gpu),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_under_torchrun_one_rank_prints_what_one_process_samples(speaking, device, processes):
    flags = ["--prompt", "abc", "--max-tokens", 12, "--temperature", 1, "--device", device]
    result = torchrun(
        processes, "-m", "narrowgauge", "run", speaking, *flags, "--tensor-parallel", processes
    )
    (seed,) = re.findall(r"^seed: (\d+)", result.stderr, re.MULTILINE)
    whole = narrowgauge.load(speaking, device=device, dtype="float32")
    text = whole.generate("abc", max_tokens=12, temperature=1, seed=int(seed))
    assert result.stdout == re.sub("\r\n?", "\n", text + "\n")
    assert result.stderr.count("generation: ") == 1


def test_the_example_runs(speaking):
    assert torchrun(2, EXAMPLE, speaking).stdout.startswith("2 ranks agree with one process")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["tensor", "expert", "context"])
def test_two_ranks_on_one_card_match_one_and_so_does_one_on_nccl(ranks, model, kind):
    names = ["deepseek-v3", "gpt-oss"] + ([] if kind == "expert" else ["smollm", "gpt2"])
    arguments = (
        functools.partial(splits.compare_models, device="cuda"),
        kind,
        {name: model(name) for name in names},
    )
    assert_all_match(ranks.run(2, *arguments))
    assert_all_match(ranks.run(1, splits.on_nccl, *arguments))


@pytest.mark.gpu
def test_16_bit_ranks_on_one_card_are_near_one(ranks, model):
    options = {"device": "cuda", "dtype": "float16"}
    names = ("none", "w4a16", "w8a8-int8", "w8a8-fp8", "w8a8-fp8-block")
    cases = {name: (model("wide"), {**options, "scheme": name}) for name in names}
    for kind in ("tensor", "context"):
        shared = ranks.run(2, splits.short_text_errors, kind, cases)
        alone = ranks.run(1, splits.on_nccl, splits.short_text_errors, kind, cases)
        for errors in shared + alone:
            for name, of_texts in errors.items():
                # Rounding to 16 bits in another order tips some 8-bit codes in every text.
                assert np.median(of_texts) < (0.05 if name.startswith("w8a8") else 0.005), name
