"""`narrowgauge quantize`: its flags, its text, and runs that are cut short."""

import contextlib
import functools
import json
import shutil

import pytest
import torch

import checkpoints
import families
import mixture_families
import narrowgauge
import quantizing
from narrowgauge import CheckpointError, InvalidArgument, _core, _corpus
from narrowgauge._cli import loading
from narrowgauge._tokenizer import Tokenizer
from oracles import relative_error
from quantizing import DEVICES, calibration, files_in, logits, quantize, tensors_in
from test_text import write_tokenizer

SCHEMES = [name for name in _core.Scheme.names() if name != "none"]
# The layouts of some schemes take only whole groups and tiles.
EVEN = {
    "wide": {
        **quantizing.DENSE["llama"],
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
    },
    "gpt2": {**quantizing.DENSE["gpt2"], "n_embd": 96},
    "phi3": {**quantizing.DENSE["phi3"], "intermediate_size": 160},
}
EVEN_LATENT = {**mixture_families.with_every_expert("deepseek-v3"), "kv_lora_rank": 48}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        if name in EVEN:
            return quantizing.add_text(families.write(path, EVEN[name]))
        if name == "latent":
            return quantizing.add_text(mixture_families.write(path, EVEN_LATENT))
        return quantizing.write_model(path, name, every_expert=True)

    return folder


def quantized_modules(folder):
    names = tensors_in(folder)
    return {name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")}


def test_the_command_reports_what_it_wrote(model, tmp_path, command):
    source = model("wide")
    result = command("quantize", source, "--scheme", "w4a16", "-o", tmp_path, *calibration(source))
    assert result.returncode == 0, result.stderr
    assert "calibration: 192 tokens in 4 samples" in result.stderr
    assert result.stdout.startswith("14 modules in w4a16")
    assert "by gptq\nwrote " in result.stdout
    assert (tmp_path / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()

    again = command("quantize", source, "--scheme", "w8a16", "-o", tmp_path)
    assert again.returncode == 1
    assert "--force" in again.stderr
    assert quantize(source, tmp_path, "--scheme", "w8a16", "--force")["schemes"] == {"w8a16": 14}


def test_force_does_not_delete_the_calibration_text(model, tmp_path):
    line = (model("wide"), tmp_path, "--scheme", "w8a16")
    quantize(*line)
    text = shutil.copy(model("wide") / "text", tmp_path / "text.txt")
    with pytest.raises(InvalidArgument, match="would be deleted"):
        quantize(*line, "--force", "--calibration", text)
    assert text.exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["rtn", "gptq", "awq", "smoothquant"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_takes_every_method(model, tmp_path, scheme, method, device):
    source = model("wide")
    flags = ("--scheme", scheme, "--method", method, *calibration(source))
    quantize(source, tmp_path, *flags, device=device)
    expected = logits(source)
    plain = relative_error(logits(source, scheme=scheme), expected)
    assert 0 < relative_error(logits(tmp_path), expected) < 1.25 * plain


@pytest.mark.parametrize("name", ["gpt2", "phi3", "latent", "moe-gpt-oss"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_suits_fused_and_stacked_modules(model, tmp_path, scheme, name):
    source = model(name)
    quantize(source, tmp_path, "--scheme", scheme, *calibration(source))
    expected = logits(source)
    plain = relative_error(logits(source, scheme=scheme), expected)
    assert 0 < relative_error(logits(tmp_path), expected) < 1.25 * plain


def test_without_clipping_it_is_the_rounding_of_a_load(model, tmp_path):
    source = model("wide")
    quantize(source, tmp_path, "--scheme", "w8a8-fp8", "--no-clip")
    assert (logits(tmp_path) == logits(source, scheme="w8a8-fp8")).all()


@pytest.mark.parametrize("name", ["wide", "latent"])
@pytest.mark.parametrize("method", ["rtn", "gptq", "awq"])
def test_the_source_may_be_fp8(model, tmp_path, name, method):
    fp8, output = tmp_path / "fp8", tmp_path / "out"
    quantize(model(name), fp8, "--scheme", "w8a8-fp8")
    flags = ("--method", method, "--skip", "o_proj", *calibration(model(name)))
    report = quantize(fp8, output, "--scheme", "w8a16", *flags)
    assert any("already quantized" in warning for warning in report["warnings"])
    assert tensors_in(output)["model.layers.0.self_attn.o_proj.weight"].dtype == torch.float32
    expected = logits(fp8, weight_only=True)
    plain = relative_error(logits(model(name), scheme="w8a16"), logits(model(name)))
    assert relative_error(logits(output), expected) < 1.5 * plain


def test_patterns_choose_the_modules(model, tmp_path):
    flags = ["--skip", "layers.0.mlp,k_proj", "--skip", r"re:.*\.1\..*o_proj"]
    flags += ["--override", "layers.*.mlp=w4a16:32", "--override", "down_proj=w8a8-fp8"]
    report = quantize(model("wide"), tmp_path, "--scheme", "w8a16", *flags)
    expected = {"0.self_attn.o_proj", "1.mlp.gate_proj", "1.mlp.up_proj", "1.mlp.down_proj"}
    assert quantized_modules(tmp_path) == {f"model.layers.{name}" for name in expected}
    assert sorted(report["schemes"].values()) == [1, 1, 2]
    assert tensors_in(tmp_path)["model.layers.1.mlp.up_proj.weight_scale"].shape == (256, 4)
    assert any('"k_proj" applies to all of q_proj, k_proj, v_proj' in w for w in report["warnings"])


def test_routers_and_the_head_stay_floats_unless_asked(model, tmp_path):
    source, asked = model("moe-qwen3"), {"model.layers.0.mlp.gate", "lm_head"}
    quantize(source, tmp_path / "a", "--scheme", "w4a16", "--override", "*=w8a16")
    assert not quantized_modules(tmp_path / "a") & asked
    flags = ("--override", "0.mlp.gate=w8a16", "--head-scheme", "w8a16", *calibration(source))
    quantize(source, tmp_path / "b", "--scheme", "w8a16", *flags)
    assert quantized_modules(tmp_path / "b") - quantized_modules(tmp_path / "a") == asked
    assert relative_error(logits(tmp_path / "b"), logits(tmp_path / "a")) < 0.05


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("wide", "w4a16 --skip proj", 'pattern "proj" names no linear module'),
        ("wide", "w4a16 --skip re:(", r'pattern "re:\(" is bad'),
        ("llama", "mxfp4", "groups of 32 do not divide 200 inputs"),
        ("wide", "none", "nothing to do"),
        ("wide", "w4a16 --override mlp=w3", "w3"),
        ("wide", "w4a16 --static-activations", "no module has those"),
        ("wide", "mxfp8 --static-activations", "cannot be static"),
        ("wide", "w8a16 --method smoothquant --smoothing-strength nan", "must be 0 to 1"),
        ("wide", "w8a16 --smoothing-strength 0.8", "of --method smoothquant, but .* is rtn"),
        ("wide", "w4a16 --method awq --no-act-order", "of --method gptq, but .* is awq"),
        ("wide", "w8a16 --calibration absent.txt", "absent.txt: cannot be read"),
        ("latent", "w8a16 --kv-cache fp8", "latent cache"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(model, tmp_path, name, flags, message):
    with pytest.raises(InvalidArgument, match=message):
        quantize(model(name), tmp_path / "out", "--scheme", *flags.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_weight_that_is_not_finite_is_named(model, tmp_path, method):
    source = shutil.copytree(model("wide"), tmp_path / "source")
    name = "model.layers.1.mlp.down_proj.weight"
    checkpoints.change_tensor(source, name, lambda values: values / 0)
    with pytest.raises(CheckpointError, match=name):
        quantize(source, tmp_path / "out", "--scheme", "w8a16", "--method", method, "--samples", 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_the_model_writes_its_own_text_without_a_tokenizer(tiny, tmp_path, device):
    flags = ("--scheme", "w4a16", "--method", "gptq", "--samples", 24, "--seq-len", 40)
    report = quantize(tiny("llama"), tmp_path / "a", *flags, device=device)
    assert (report["samples"], report["tokens"]) == (24, 960)
    quantize(tiny("llama"), tmp_path / "plain", "--scheme", "w4a16", "--no-clip")
    expected = logits(tiny("llama"))
    plain = relative_error(logits(tmp_path / "plain"), expected)
    assert relative_error(logits(tmp_path / "a"), expected) < 0.9 * plain


@pytest.fixture
def interrupt(monkeypatch):
    """Has the next run stop once so many blocks are written."""

    @contextlib.contextmanager
    def after(blocks):
        @contextlib.contextmanager
        def bar(_, unit):
            def advance(done, _):
                if (unit, done) == ("block", blocks):
                    raise KeyboardInterrupt

            yield advance

        with monkeypatch.context() as patch:
            patch.setattr(loading, "progress_bar", bar)
            with pytest.raises(KeyboardInterrupt):
                yield

    return after


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("blocks", [1, 3, 4])
@pytest.mark.parametrize(
    "flags",
    [
        "w4a16 --method rtn",
        "w4a16 --method gptq --samples 1 --seq-len 2",
        "nvfp4 --method awq --kv-cache fp8 --calibration TEXT --seq-len 48",
    ],
)
def test_a_resumed_run_writes_the_same_bytes(tmp_path, interrupt, flags, blocks, device):
    source = quantizing.write_model(tmp_path / "source", "moe-qwen3")
    words = [source / "text" if word == "TEXT" else word for word in flags.split()]
    run = functools.partial(quantize, source, device=device)
    line = ("--head-scheme", "w8a16", "--scheme", *words)
    whole = run(tmp_path / "whole", *line)

    with interrupt(blocks):
        run(tmp_path / "out", *line)
    with pytest.raises(CheckpointError):
        narrowgauge.load(tmp_path / "out")
    resumed = run(tmp_path / "out", *line, "--resume")
    assert resumed["resumed_blocks"] == blocks
    assert resumed["unreached_experts"] == whole["unreached_experts"]
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_a_run_is_not_resumed_on_other_text(model, tmp_path, interrupt):
    line = (model("wide"), tmp_path / "out", "--scheme", "w4a16", "--calibration", tmp_path / "t")
    (tmp_path / "t").write_text("1 2 3")
    with interrupt(1):
        quantize(*line)
    (tmp_path / "t").write_text("1 2 4")
    with pytest.raises(InvalidArgument, match="calibration"):
        quantize(*line, "--resume")


RECORDS = ['{"text": "1 2"}', '"3\u20284"', '{"id": 0, "text": "5"}']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_may_have_any_mark_and_line_ending(model, tmp_path, encoding, newline):
    def read(name, lines):
        (tmp_path / name).write_bytes(newline.join(lines).encode(encoding))
        return _corpus.read_corpus(tmp_path / name, Tokenizer(model("wide")))

    assert read("a.txt", ["1 2", "", "3"]) == "1 2\n\n3"
    assert read("a.jsonl", ["", *RECORDS, " ", ""]) == "1 2\n\n3\u20284\n\n5"
    assert read("a.json", RECORDS) == read("a.jsonl", RECORDS)


def test_very_little_text_draws_a_warning(model, tmp_path, capsys):
    (tmp_path / "t").write_text("1 2 3")
    quantize(model("wide"), tmp_path / "o", "--scheme", "w4a16", "--calibration", tmp_path / "t")
    assert "does not fill even one sample" in capsys.readouterr().err


def test_half_an_emoji_in_a_record_is_replaced(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "\ud83d\ude00 \ud83d"}')
    text = _corpus.read_corpus(tmp_path / "a.jsonl", Tokenizer(model("wide")))
    assert text == "\N{GRINNING FACE} \N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "a.txt: holds no text"),
        ("a.txt", b"\xef\xbb\xbf\r\n \n", "a.txt: holds no text"),
        ("a.jsonl", b'\n{"text": ""}\n', "a.jsonl: holds no text"),
        ("a.txt", b"caf\xe9 au lait", "must be text in UTF-8"),
        ("a.jsonl", b'"1"\n\n{"text": ', "a.jsonl, line 3: is not valid JSON"),
        (
            "a.jsonl",
            b'{"body": "1"}',
            'line 1: must be a string, or an object with a string "text"',
        ),
        ("a.json", b'[\n  {"text": "1"}\n]', "a record on each line, but is an array"),
        ("a.jsonl", b'{"messages": []}', "line 1: this model has no chat template"),
    ],
)
def test_bad_text_gets_a_clear_message(model, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidArgument, match=message):
        quantize(
            model("wide"), tmp_path / "o", "--scheme", "w4a16", "--calibration", tmp_path / name
        )


def test_messages_go_through_the_chat_template(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ messages[0].role }} says {{ messages[0].content }}")
    record = {"messages": [{"role": "user", "content": "hello"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert _corpus.read_corpus(tmp_path / "a.jsonl", Tokenizer(tmp_path)) == "user says hello"


def test_samples_are_spread_over_the_text_and_do_not_overlap(model):
    def cut(words, **options):
        text = " ".join(f"{word}{' ' * 3}" for word in range(100, 100 + words))
        return _corpus.cut_samples(text, Tokenizer(model("wide")), **options)

    assert cut(5, count=4, length=2) == [[100, 101], [102, 103], [104]]
    assert cut(8, count=2, length=2) == [[100, 101], [104, 105]]
    assert cut(100, count=2, length=2) == [[100, 101], [150, 151]]


def test_each_sample_has_the_start_token(tmp_path):
    write_tokenizer(tmp_path)
    samples = _corpus.cut_samples("abcdefg", Tokenizer(tmp_path), count=9, length=5)
    assert [(sample[0], len(sample)) for sample in samples] == [(1, 5), (1, 5)]
