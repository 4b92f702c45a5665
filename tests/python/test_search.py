"""Batches, drafts and beams."""

import concurrent.futures
import re

import pytest
import torch

import checkpoints
import narrowgauge
import oracles
from test_commands import assert_one_message
from test_text import write_tokenizer

TOKENS = oracles.random_tokens(140, vocabulary=211)
PROMPTS = [TOKENS[:60], TOKENS[60:61], TOKENS[61:135]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model(tiny):
    return narrowgauge.load(tiny("llama"), device="cpu")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A tiny model with a tokenizer."""
    settings = {**checkpoints.TINY["llama"], "vocab_size": 286}
    folder = checkpoints.write_random(tmp_path_factory.mktemp("talker"), settings)
    write_tokenizer(folder)
    return folder


def beams_of_transformers(oracle, prompt, *, max_tokens, beams, length_penalty=1.0, stop_tokens=()):
    tokens = oracle.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=max_tokens,
        num_beams=beams,
        length_penalty=length_penalty,
        eos_token_id=list(stop_tokens) or None,
        pad_token_id=0,
        do_sample=False,
    )[0, len(prompt) :].tolist()
    return (tokens[:-1], "stop_token") if tokens[-1] in stop_tokens else (tokens, "max_tokens")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt2-untied"])
def test_beam_search_finds_what_transformers_finds(tiny, name, device):
    model = narrowgauge.load(tiny(name), device=device, dtype="float32")
    oracle = oracles.load(tiny(name))
    reasons = set()
    for options in [
        {"beams": 4},
        {"beams": 2, "stop_tokens": range(0, 211, 9)},
        {"beams": 5, "stop_tokens": range(1, 211, 20), "length_penalty": 2.0},
        {"beams": 3, "stop_tokens": range(2, 211, 15), "length_penalty": 0.0},
        {"beams": 3, "stop_tokens": range(3, 211, 4), "length_penalty": 1.2},
    ]:
        streams = model.stream_batch(PROMPTS, max_tokens=12, **options)
        for prompt, stream in zip(PROMPTS, streams, strict=True):
            expected = beams_of_transformers(oracle, prompt, max_tokens=12, **options)
            assert (list(stream), stream.finish_reason) == expected, options
            reasons.add(stream.finish_reason)
    assert reasons == {"stop_token", "max_tokens"}


def test_more_beams_than_tokens_try_every_pair(model):
    def log_probabilities(tokens):
        return torch.from_numpy(model.logits(tokens)[-1]).log_softmax(-1)

    firsts = log_probabilities([7])
    pairs = torch.stack([firsts[first] + log_probabilities([7, first]) for first in range(211)])
    assert model.generate([7], max_tokens=2, beams=300) == list(divmod(int(pairs.argmax()), 211))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 4}])
def test_a_batch_of_texts_gives_what_each_gives_alone(talker, options):
    model = narrowgauge.load(talker, device="cpu")
    prompts = ["a", "the quick brown fox", "jumps"]
    alone = [model.generate(prompt, max_tokens=10, **options) for prompt in prompts]
    assert model.generate_batch(iter(prompts), max_tokens=10, **options) == alone
    assert model.generate_batch([]) == []


def test_threads_may_each_follow_a_prompt_of_one_batch(model):
    with concurrent.futures.ThreadPoolExecutor(len(PROMPTS)) as pool:
        together = list(pool.map(list, model.stream_batch(PROMPTS, max_tokens=40)))
    assert together == [model.generate(prompt, max_tokens=40) for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 4}])
def test_a_draft_changes_no_token(tiny, model, options):
    draft = narrowgauge.load(tiny("llama"), device="cpu", scheme="w4a16")
    stream = model.stream(PROMPTS[0], max_tokens=60, draft=draft, draft_tokens=3, **options)
    assert list(stream) == model.generate(PROMPTS[0], max_tokens=60, **options)
    assert 0 < stream.accepted_tokens < stream.proposed_tokens


def test_a_draft_may_have_another_vocabulary(talker, model):
    wider = narrowgauge.load(talker, device="cpu")
    options = {"max_tokens": 30, "temperature": 1, "seed": 1}
    for target, draft in [(model, wider), (wider, model)]:
        plain = target.generate_batch(PROMPTS, **options)
        assert target.generate_batch(PROMPTS, draft=draft, **options) == plain


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "list of prompts, but is a str"),
        ([1, 2], {}, "is a int"),
        ([[1], "text"], {}, "all text and messages, or all token ids"),
        ([[1], [211]], {}, "prompt at index 1: token id 211"),
        ([[1]], {"draft": "folder"}, "draft must be a Model"),
        ([[1]], {"beams": 1.5}, "beams must be an integer"),
        ([[1]], {"beams": 2, "temperature": 1}, "does not sample"),
    ],
)
def test_bad_arguments(model, prompts, options, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        model.generate_batch(prompts, **options)


@pytest.mark.parametrize("beams", [1, 3])
def test_run_takes_a_batch_with_a_draft_or_beams(command, talker, beams):
    flags = [f"--beams={beams}"] if beams > 1 else [f"--draft={talker}"]
    result = command(
        "run", talker, "--prompt=a", "--prompt=b c", "--max-tokens=6", "--device=cpu", *flags
    )
    model = narrowgauge.load(talker, device="cpu")
    first, second = (model.generate(prompt, max_tokens=6, beams=beams) for prompt in ["a", "b c"])
    assert result.stdout == f"--- 1 ---\n{first}\n--- 2 ---\n{second}\n"
    assert "2 of 2 cut off by --max-tokens" in result.stderr
    report = re.search(r"^draft: 8 of 8 tokens accepted \(100%\)", result.stderr, re.MULTILINE)
    assert bool(report) == (beams == 1)


def test_run_checks_the_draft_before_it_loads(command, talker, tmp_path):
    for flags, pattern in [([], "config.json"), (["--beams=2"], "cannot use a draft")]:
        result = command("run", talker, "--prompt=a", f"--draft={tmp_path}", *flags)
        assert_one_message(result, pattern)
        assert "loaded in" not in result.stderr
