import numpy as np
import pytest
import torch
import transformers

import checkpoints
import narrowgauge
import oracles

PROMPT = oracles.random_tokens(50, vocabulary=211)


@pytest.fixture(scope="module")
def model(tiny):
    return narrowgauge.load(tiny("llama"), device="cpu")


@pytest.mark.parametrize("scheme", ["none", "w4a16"])
@pytest.mark.parametrize("name", ["llama3-rope", "gpt2-untied"])
def test_cached_generation_equals_the_uncached_run(tiny, name, scheme):
    model = narrowgauge.load(tiny(name), device="cpu", scheme=scheme)
    tokens = list(PROMPT)
    for _ in range(30):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    assert PROMPT + model.generate(PROMPT, max_tokens=30) == tokens


@pytest.mark.parametrize("name", [checkpoints.CHAT_MODEL, checkpoints.BASE_MODEL])
def test_real_models_write_what_transformers_writes(name):
    prompt = "Name the largest planet."
    model = narrowgauge.load(name, device="cpu")
    generation = model.stream(prompt, max_tokens=20)
    text = "".join(generation)

    start = len(generation.prompt_tokens)
    tokens = oracles.load(name).generate(
        torch.tensor([generation.prompt_tokens]), max_new_tokens=20, do_sample=False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert text == tokenizer.decode(tokens[0, start:], skip_special_tokens=True)

    uncached = model.logits(generation.prompt_tokens + generation.tokens)[start - 1 : -1]
    assert uncached.argmax(axis=1).tolist() == generation.tokens


def test_a_seed_fixes_the_sample(model):
    def sample(seed):
        return model.generate(PROMPT, max_tokens=20, temperature=1, seed=seed)

    assert sample(1) == sample(1)
    assert sample(1) != sample(2)


def test_without_a_seed_each_sample_draws_its_own(model):
    options = {"max_tokens": 20, "temperature": 5}
    first, second = model.stream(PROMPT, **options), model.stream(PROMPT, seed=None, **options)
    assert first.seed != second.seed
    assert list(first) == model.generate(PROMPT, seed=first.seed, **options)


@pytest.mark.parametrize(
    "device", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("temperature", [1e-37, 1e-45, 1e-300])
def test_the_coldest_samples_are_greedy(tiny, device, temperature):
    model = narrowgauge.load(tiny("llama"), device=device, dtype="float32")
    greedy = model.generate(PROMPT, max_tokens=5)
    assert model.generate(PROMPT, max_tokens=5, temperature=temperature) == greedy


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.3), (20, 0.6)])
def test_samples_follow_the_distribution_of_transformers(model, top_k, top_p):
    prompt, temperature, draws = PROMPT[:2], 0.5, 1500
    scores = torch.from_numpy(model.logits(prompt)[-1:]) / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy() * draws

    options = {"max_tokens": 1, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    samples = [model.generate(prompt, seed=seed, **options)[0] for seed in range(draws)]
    counts = np.bincount(samples, minlength=len(expected))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_says_why_it_ended(tiny, model):
    def run(model, **options):
        generation = model.stream(PROMPT, **options)
        assert generation.finish_reason is None
        return list(generation), generation.finish_reason

    tokens, reason = run(model, max_tokens=10)
    assert (len(tokens), reason) == (10, "max_tokens")
    before_stop = tokens[: tokens.index(tokens[5])]
    assert run(model, stop_tokens=[tokens[5]]) == (before_stop, "stop_token")
    short = narrowgauge.load(tiny("llama"), device="cpu", max_context=len(PROMPT) + 3)
    assert run(short) == (tokens[:3], "context_full")


def test_streams_may_take_turns(model):
    prompts = [PROMPT, np.array(PROMPT[:7])]
    together = zip(*(model.stream(prompt, max_tokens=8) for prompt in prompts), strict=True)
    apart = zip(*(model.generate(prompt, max_tokens=8) for prompt in prompts), strict=True)
    assert list(together) == list(apart)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        (b"text", {}, "is a bytes"),
        ([1] * 161, {}, "161.*160"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": None}, "temperature must be a .*number, but is None"),
        ([1], {"temperature": "hot"}, "temperature must be a .*number, but is 'hot'"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_p": [0.9]}, "top_p must be a .*number"),
        ("hi", {"max_new_tokens": 3}, "'max_new_tokens'; choose from chat, max_tokens, temp"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"max_tokens": 2**70}, "max_tokens"),
    ],
)
def test_bad_arguments(model, prompt, options, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        model.generate(prompt, **options)


@pytest.mark.parametrize("tokens", [b"text", bytearray(b"text"), 7])
def test_logits_take_neither_bytes_nor_a_lone_id(model, tokens):
    with pytest.raises(narrowgauge.InvalidArgument, match=type(tokens).__name__):
        model.logits(tokens)


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_p": 0.5}])
def test_warns_of_options_that_greedy_generation_ignores(model, options):
    with pytest.warns(UserWarning, match="no effect at temperature 0"):
        tokens = model.generate(PROMPT, max_tokens=3, **options)
    assert tokens == model.generate(PROMPT, max_tokens=3)
