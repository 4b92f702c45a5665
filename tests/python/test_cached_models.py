"""Models with a quantized cache, and with windows that free its pages."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import families
import narrowgauge
import oracles
import rounding
from oracles import relative_error
from test_commands import report

TOKENS = oracles.random_tokens(131, vocabulary=211)
PROMPTS = [TOKENS[:60], TOKENS[60:61], TOKENS[20:]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ELEMENTS = {"int8": np.int8, "fp8": rounding.E4M3}
# For each of two heads, and small enough that the largest keys and values saturate.
REACHES = {"k_scale": [2.0, 5.0], "v_scale": [6.0, 2.5]}


class RoundingCache(transformers.DynamicCache):
    """`round_states` takes `[heads, tokens, size]`, and the name of their stored scale."""

    def __init__(self, round_states):
        super().__init__()
        self.round_states = round_states

    def update(self, keys, values, *arguments, **keywords):
        keys, values = (
            torch.from_numpy(self.round_states(states[0].numpy(), name))[None]
            for states, name in zip((keys, values), REACHES, strict=True)
        )
        return super().update(keys, values, *arguments, **keywords)


def by_token(kind):
    return lambda states, _: rounding.per_token(states, ELEMENTS[kind])


def stored_scales(kind, name):
    return np.float32(REACHES[name]).reshape(-1, 1, 1) / rounding.largest(ELEMENTS[kind])


def by_stored_scales(kind):
    return lambda states, name: rounding.static(states, ELEMENTS[kind], stored_scales(kind, name))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def folder(name):
        return families.write(tmp_path_factory.mktemp(name), families.CONFIGS[name])

    return folder


def calibrated(source, folder, kind):
    shutil.copytree(source, folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for layer in range(3):
        for name in REACHES:
            scales = torch.from_numpy(stored_scales(kind, name))
            tensors[f"model.layers.{layer}.self_attn.{name}"] = scales
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    declaration = f'{{"quantization": {{"kv_cache_quant_algo": "{kind.upper()}"}}}}'
    (folder / "hf_quant_config.json").write_text(declaration)
    return folder


def load(folder, device="cpu", **options):
    return narrowgauge.load(folder, device=device, dtype="float32", **options)


def assert_rounds_alike(model, folder, round_states):
    """A last bit can tip a code, but that does far less than rounding them all."""
    oracle = families.load(folder)
    with torch.inference_mode():
        cache = RoundingCache(round_states)
        expected = oracle(torch.tensor([TOKENS]), past_key_values=cache).logits[0]
    rounding_error = relative_error(oracles.logits(oracle, TOKENS), expected)
    assert relative_error(model.logits(TOKENS), expected) < rounding_error / 10


@pytest.mark.parametrize("device", [*DEVICES, "reference"])
@pytest.mark.parametrize("kind", ELEMENTS)
@pytest.mark.parametrize("name", ["mistral-mixed", "gemma2", "gemma3", "gpt2-by-depth"])
def test_logits_match_transformers_with_a_cache_that_rounds_alike(family, name, kind, device):
    assert_rounds_alike(load(family(name), device, kv_cache=kind), family(name), by_token(kind))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "other"), [("int8", "fp8"), ("fp8", "int8")])
def test_stored_scales_serve_their_own_type_when_it_is_asked_for(
    family, tmp_path, kind, other, device
):
    source = family("mistral")
    folder = calibrated(source, tmp_path / "calibrated", kind)
    assert_rounds_alike(load(folder, device, kv_cache=kind), source, by_stored_scales(kind))
    assert_rounds_alike(load(folder, device, kv_cache=other), source, by_token(other))
    assert np.array_equal(load(folder, device).logits(TOKENS), load(source, device).logits(TOKENS))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["float", *ELEMENTS])
def test_every_way_to_generate_agrees_with_one_pass(family, kind, device):
    model = load(family("gemma2-defaults"), device, kv_cache=kind)
    plain = [model.generate(prompt, max_tokens=40) for prompt in PROMPTS]
    for prompt, tokens in zip(PROMPTS, plain, strict=True):
        assert model.logits(prompt + tokens[:-1])[-40:].argmax(-1).tolist() == tokens
    assert model.generate_batch(PROMPTS, max_tokens=40) == plain

    draft = load(family("gemma2-defaults"), device, kv_cache=kind, scheme="w4a16")
    streams = model.stream_batch(PROMPTS, max_tokens=40, draft=draft, draft_tokens=9)
    assert list(map(list, streams)) == plain
    assert 0 < sum(s.accepted_tokens for s in streams) < sum(s.proposed_tokens for s in streams)


def plain_beam_search(model, prompt, steps, width):
    """It runs each whole text anew."""
    beams = [(0.0, [])]
    for _ in range(steps):
        children = []
        for score, tokens in beams:
            scores = torch.from_numpy(model.logits(prompt + tokens)[-1]).log_softmax(-1).tolist()
            children += [(score + each, [*tokens, token]) for token, each in enumerate(scores)]
        beams = sorted(children, reverse=True)[:width]
    return beams[0][1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["float", *ELEMENTS])
def test_beams_that_share_pages_find_what_whole_texts_do(family, kind, device):
    model = load(family("gemma2-defaults"), device, kv_cache=kind)
    # Both the end of a page and the freeing of one fall within the search.
    prompts = [TOKENS[:60], TOKENS[:83]]
    expected = [plain_beam_search(model, prompt, steps=8, width=3) for prompt in prompts]
    assert model.generate_batch(prompts, max_tokens=8, beams=3) == expected


def test_a_prompt_of_many_chunks_passes_through_a_window(tmp_path):
    settings = {**families.CONFIGS["mistral"], "max_position_embeddings": 2000}
    folder = families.write(tmp_path, settings)
    tokens = oracles.random_tokens(1800, vocabulary=211)
    expected = oracles.logits(families.load(folder), tokens)
    model = load(folder)
    assert relative_error(model.logits(tokens), expected) < 1e-4
    assert model.generate(tokens, max_tokens=1) == [int(expected[-1].argmax())]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ELEMENTS)
def test_verify_allows_for_a_quantized_cache(verify, family, kind, device):
    status, _, message = verify(family("gemma3"), f"--kv-cache={kind}", f"--device={device}")
    assert status == 0, message


def test_the_commands_say_what_the_cache_is(command, family, tmp_path):
    folder = calibrated(family("mistral"), tmp_path / "calibrated", "fp8")
    plain = command("inspect", folder, "--device=cpu").stdout
    assert "float32, 1.5 kB a token; the checkpoint's scales are for --kv-cache fp8" in plain
    assert "3 of 3 layers keep only a window of 24" in plain

    found = report(command("inspect", folder, "--kv-cache=int8", "--json"))
    assert (found["kv_cache"], found["calibrated_cache_layers"]) == ("int8", 0)
    assert found["cache_bytes_per_token"] == 3 * 2 * 2 * (32 + 4)

    result = command("bench", "model", folder, "--kv-cache=fp8", "--prompt-tokens=9", "--json")
    assert report(result)["kv_cache"] == "fp8"
    assert "cache: fp8, 384 B a token; the checkpoint's scales;" in result.stderr


def test_an_unknown_type_is_refused(family):
    with pytest.raises(narrowgauge.InvalidArgument, match="kv_cache must be one of float, int8"):
        load(family("mistral"), kv_cache="int4")
