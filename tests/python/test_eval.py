"""`eval` and `compare`, against transformers and against torch's own losses."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import checkpoints
import mixture_families
import oracles
from narrowgauge import _core, _options
from narrowgauge._cli import plot
from test_commands import assert_one_message, report
from test_text import write_tokenizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LICENCE = Path(__file__).parents[2] / "LICENSE"
TEXT = "the quick brown fox jumps over the lazy dog, and then it sleeps until noon.\n" * 2
# Enough for the tokenizer's pieces.
SMALL = {**checkpoints.TINY["llama"], "vocab_size": 300}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = checkpoints.write_random(tmp_path_factory.mktemp("model"), SMALL)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def run(in_process):
    """Gives a command's report, or its last message if it fails."""

    def run(*arguments):
        status, printed = in_process(*arguments, "--json")
        return printed.err.splitlines()[-1] if status else json.loads(printed.out)

    return run


def windows(folder, length):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    start, *tokens = tokenizer.encode(TEXT)
    return [[start, *tokens[at : at + length - 1]] for at in range(0, len(tokens), length - 1)]


def predictions(model, sequences):
    return torch.cat([oracles.logits(model, each)[:-1] for each in sequences]).double()


def perplexity(logits, sequences):
    targets = torch.tensor([token for each in sequences for token in each[1:]])
    return torch.nn.functional.cross_entropy(logits, targets).exp().item()


def rounded(folder, scheme):
    model = oracles.load(folder)
    oracles.round_weights(oracles.block_projections(model), scheme)
    return model


def test_a_real_model_has_the_perplexity_that_transformers_finds(command, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(LICENCE.read_text().split()[:300]))
    flags = ("--text", path, "--device=cpu", "--dtype=float32", "--json")
    found = report(command("eval", checkpoints.CHAT_MODEL, *flags))

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.CHAT_MODEL)
    tokens = torch.tensor([tokenizer.encode(path.read_text())])
    with torch.inference_mode():
        loss = oracles.load(checkpoints.CHAT_MODEL)(tokens, labels=tokens).loss
    assert (found["sequences"], found["tokens"]) == (1, tokens.numel() - 1)
    assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_figures_against_a_reference_are_torchs(run, model, text, device):
    flags = ("--scheme=w4a16", "--seq-len=50", f"--device={device}", "--dtype=float32")
    found = run("eval", model, "--text", text, "--against", model, *flags)

    sequences = windows(model, 50)
    p, q = (predictions(each, sequences) for each in (oracles.load(model), rounded(model, "w4a16")))
    divergences = (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)
    expected = {
        "sequences": 4,
        "tokens": len(p),
        "perplexity": perplexity(q, sequences),
        "reference_perplexity": perplexity(p, sequences),
        "kl_divergence": divergences.mean().item(),
        "kl_divergence_p99": np.quantile(divergences, 0.99, method="inverted_cdf"),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert found["top1_agreement"] < 1


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
def test_mixtures_go_block_by_block(run, text, tmp_path, name):
    folder = tmp_path / "model"
    mixture_families.write(folder, {**mixture_families.CONFIGS[name], "vocab_size": 300})
    write_tokenizer(folder)
    found = run("eval", folder, "--text", text, "--against", folder, "--layers", "--device=cpu")
    sequences = windows(folder, 160)
    expected = perplexity(predictions(mixture_families.load(folder), sequences), sequences)
    assert found["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert (found["kl_divergence"], found["top1_agreement"]) == (0, 1)
    assert {layer["accumulated_error"] for layer in found["layers"]} == {0}


@pytest.mark.parametrize("device", DEVICES)
def test_layers_show_where_the_error_arises(run, model, text, tmp_path, device):
    faulty = checkpoints.write_random(tmp_path / "faulty", SMALL)
    checkpoints.change_tensor(faulty, "model.layers.0.mlp.down_proj.weight", lambda w: 1.1 * w)
    flags = ("--layers", f"--device={device}", "--dtype=float32")
    layers = run("eval", faulty, "--text", text, "--against", model, *flags)["layers"]
    own = {layer["name"]: layer["own_error"] for layer in layers}
    accumulated = {layer["name"]: layer["accumulated_error"] for layer in layers}
    assert [name for name, error in own.items() if error] == ["block 0 mlp"]
    assert [error > 0 for error in accumulated.values()] == [False] * 2 + [True] * 4

    tokens = torch.tensor(windows(model, 160))
    with torch.inference_mode():
        actual, expected = (
            oracles.load(each)(tokens, output_hidden_states=True).hidden_states[1]
            for each in (faulty, model)
        )
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
    assert own["block 0 mlp"] == accumulated["block 0 mlp"] == pytest.approx(error, rel=1e-4)


def test_layers_are_by_default_against_the_model_as_stored(command, model, text):
    result = command("eval", model, "--text", text, "--layers", "--head-scheme=w4a16")
    assert result.returncode == 0, result.stderr
    assert "top-1 agreement" in result.stdout
    assert result.stdout.endswith("The largest errors arise in head.\n")


def test_less_memory_changes_no_figure(model):
    subjects = [
        _core.Subject(model, _options.LoadOptions(device="cpu", scheme=scheme).native())
        for scheme in ("w8a8-int8", None)
    ]
    evaluation = _core.Evaluation(subjects[:1], subjects[1])

    def figures(state_bytes):
        options, steps = _core.EvaluationOptions(), []
        options.by_layer, options.state_bytes = True, state_bytes
        options.progress = lambda done, total: steps.append(done / total)
        (quality,) = evaluation.run(windows(model, 50), options)
        assert steps[-1] == 1
        errors = [(layer.own, layer.accumulated) for layer in quality.layers]
        return len(steps), (quality.perplexity, quality.agreement.divergence, errors)

    (few, at_once), (many, apart) = figures(1 << 30), figures(1)
    assert (many, apart) == (4 * few, at_once)


def test_logits_that_overflow_are_an_error(run, model, text, tmp_path):
    broken = checkpoints.write_random(tmp_path / "broken", SMALL)
    checkpoints.change_tensor(broken, "model.embed_tokens.weight", lambda table: 1e6 * table)
    message = run("eval", broken, "--text", text, "--against", model, "--dtype=float16")
    assert "not finite in float16" in message


def test_bad_input_is_refused(run, model, text, tiny, tmp_path):
    (tmp_path / "blank.txt").write_bytes(b"\xef\xbb\xbf\r\n \r\n")
    deeper = checkpoints.write_random(tmp_path / "deeper", {**SMALL, "num_hidden_layers": 3})
    foreign = checkpoints.write_random(tmp_path / "foreign", SMALL)
    (foreign / "tokenizer.json").write_text(
        (model / "tokenizer.json").read_text().replace('"q":', '"Q":')
    )
    for flags, message in [
        (["--text", tmp_path / "blank.txt"], "holds no text"),
        (["--text", tmp_path / "absent.txt"], "cannot be read"),
        (["--seq-len=161"], "context of 160, but is 161"),
        (["--seq-len=1"], "from 2"),
        (["--layers"], "give --against"),
        (["--against", tiny("llama")], "300 and 211 tokens"),
        (["--against", foreign], "different tokenizers"),
        (["--against", deeper, "--layers"], "has 2 blocks of width 96, and the reference 3"),
    ]:
        assert message in run("eval", model, "--text", text, *flags)


@pytest.mark.parametrize("device", DEVICES)
def test_compare_measures_every_scheme_as_eval_does(run, model, text, device):
    flags = ("--text", text, f"--device={device}", "--samples=2", "--seq-len=40")
    found = run("compare", model, *flags, "--repeats=1", "--group-size=32", "--checkpoint", model)
    rows = {row["name"]: row for row in found["schemes"]}
    assert list(rows) == ["as stored", *_core.Scheme.names()[1:], str(model)]
    assert rows["as stored"]["kl_divergence"] == rows[str(model)]["kl_divergence"] == 0
    assert 0 < rows["w8a16"]["kl_divergence"] < rows["w4a16"]["kl_divergence"]
    assert rows["w8a16"]["weight_bytes"] < rows["as stored"]["weight_bytes"]
    for row in rows.values():
        assert min(row["prompt_tokens_per_second"], row["generated_tokens_per_second"]) > 0

    alone = run("eval", model, *flags, "--scheme=w4a16", "--group-size=32", "--against", model)
    for figure in ("perplexity", "kl_divergence", "top1_agreement"):
        assert rows["w4a16"][figure] == alone[figure]


def test_compare_scores_a_model_that_is_too_large_to_time(run, model, text, monkeypatch):
    monkeypatch.setattr(_core, "free_bytes", lambda _: 1000)
    _, row = run("compare", model, "--text", text, "--schemes=w8a16")["schemes"]
    assert row["kl_divergence"] > 0
    assert row["generated_tokens_per_second"] is None
    assert "does not fit in the 1.0 kB" in row["refusal"]


def test_compare_prints_a_table_and_draws_a_plot(command, model, text, tmp_path):
    pytest.importorskip("matplotlib")
    flags = ("--text", text, "--schemes=w8a16,mxfp4", "--repeats=1")
    result = command("compare", model, *flags, "--plot", tmp_path / "plot.svg")
    assert result.returncode == 0, result.stderr
    names = [line.split("  ")[0] for line in result.stdout.splitlines()[-4:]]
    assert names == ["scheme", "as stored", "w8a16", "mxfp4"]
    drawing = (tmp_path / "plot.svg").read_text()
    assert drawing.count("w8a16") == drawing.count("mxfp4") == 2
    assert_one_message(command("compare", model, *flags, "--plot=plot.txt"), r"end in \.svg")


def test_a_plot_without_matplotlib_is_refused_before_any_work(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    message = run("compare", tmp_path, "--text=absent", "--plot", tmp_path / "plot.png")
    assert "pip install 'narrowgauge[plot]'" in message


def test_the_plot_joins_the_schemes_that_none_beats():
    points = {"slow": (1, 0.1), "beaten": (2, 0.5), "fast": (3, 0.4)}
    assert plot.unbeaten(points) == [(1, 0.1), (3, 0.4)]
