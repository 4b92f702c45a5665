"""Padded batches, caches and compiling, on tiny models of the transformers adapter."""

import pytest
import torch
import transformers

import adapting
from adapting import DEVICES, TOKENS, assert_close, load, load_plain, logits
from oracles import relative_error

family = adapting.family

# A GPU gets what its users do, Inductor and CUDA graphs. For a CPU, Inductor takes too long.
COMPILERS = {"cpu": {"backend": "aot_eager", "mode": None}, "cuda": {}}


@pytest.fixture
def compiler(device, monkeypatch):
    """Makes `CompileConfig` suit the device, and checks afterwards that it took effect."""
    settings = transformers.CompileConfig
    to_dict = settings.to_dict
    monkeypatch.setattr(settings, "to_dict", lambda self: to_dict(self) | COMPILERS[device])
    counters = torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    yield
    assert counters["stats"]["unique_graphs"] >= 1
    assert counters["inductor"]["cudagraph_skips"] == 0


def compiled_options():
    settings = transformers.CompileConfig(fullgraph=True)
    settings._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": settings}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gpt-neox", "moe-gpt-oss"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_token(family, name, side, device):
    model, plain = load(family(name), device_map=device), load_plain(family(name))
    mask = torch.ones_like(TOKENS)
    real = slice(7, None) if side == "left" else slice(None, -7)
    mask[1] = 0
    mask[1, real] = 1
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    actual = logits(model, attention_mask=mask.to(device), position_ids=positions.to(device))
    assert_close(actual[0], logits(plain, TOKENS[:1])[0])
    assert_close(actual[1, real], logits(plain, TOKENS[1:, real])[0])


def generated(model, **options):
    mask = torch.ones_like(TOKENS, device=model.device)
    mask[1, :7] = 0
    tokens = TOKENS.to(model.device)
    return model.generate(tokens, attention_mask=mask, max_new_tokens=5, **options).cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["olmo2", "moe-gpt-oss", "moe-deepseek-v3"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}]
)
def test_generate(family, name, options, device):
    model, plain = load(family(name), device_map=device), load_plain(family(name))
    assert torch.equal(generated(model, **options), generated(plain, **options))


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_compiles_whole_with_a_static_cache(family, device, compiler):
    model = load(family("moe-gpt-oss"), "w4a16", group_size=32, device_map=device)
    assert torch.equal(generated(model, **compiled_options()), generated(model))


def assert_steps_in_bfloat16(folder, device, prompts, **options):
    """Each step's logits err no more than twice as much as transformers' own in that type."""
    model = load(folder, "w4a16", group_size=32, dtype=torch.bfloat16, device_map=device)
    options |= {"return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(prompts, device=device)
    result = model.generate(prompts.to(device), attention_mask=mask, max_new_tokens=19, **options)

    plain = adapting.with_values_of(model, load_plain(folder))
    tokens, first = result.sequences[:, :-1], prompts.shape[1] - 1
    expected = logits(plain, tokens)[:, first:]
    theirs = logits(plain.bfloat16(), tokens)[:, first:]
    ours = torch.stack(result.logits, dim=1)
    assert relative_error(ours, expected) < 2 * relative_error(theirs, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 2])
def test_bfloat16_with_a_growing_cache(family, batch, device):
    assert_steps_in_bfloat16(family("olmo2-heads-of-128"), device, TOKENS[:batch])


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_compiled(family, device, compiler):
    assert_steps_in_bfloat16(family("olmo2-heads-of-128"), device, TOKENS, **compiled_options())


def test_an_eager_step_passes_the_dispatcher_by(family):
    model = load(family("olmo2"), "w8a16")
    with torch.autograd.profiler.profile() as profile:
        logits(model)
    names = {event.name for event in profile.function_events}
    assert "aten::embedding" in names
    assert not [name for name in names if name.startswith("narrowgauge::")]


@pytest.mark.parametrize("device", DEVICES)
def test_the_benchmark_runs(device, compiler, monkeypatch, capsys):
    options = ["--shape=tiny", f"--device={device}", "--batch=2", "--steps=3", "--repeats=1"]
    adapting.run_script(monkeypatch, "benchmarks/transformers_generate.py", *options)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["eager", "2"], ["compiled", "2"]]
    # One for each model, and none for a later call.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
