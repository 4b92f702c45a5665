import json
import re
import signal
import subprocess
import sys

import pytest
import safetensors
import tokenizers

import narrowgauge
from checkpoints import BASE_MODEL, CHAT_MODEL
from narrowgauge import _core
from oracles import SCHEMES, normal
from test_text import write_tokenizer

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def report(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_one_message(result, pattern):
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    assert result.stderr.count("error:") == 1
    assert "Traceback" not in result.stderr
    assert re.match(f"narrowgauge: error: .*{pattern}", result.stderr.splitlines()[-1])


def test_the_readme_command_gives_a_sensible_answer(command):
    result = command("run", CHAT_MODEL, "--scheme", "w8a8-int8", "--prompt", "Why is the sky blue?")
    assert result.returncode == 0, result.stderr
    assert "blue" in result.stdout
    assert "scatter" in result.stdout
    assert "<|" not in result.stdout
    for line in ("device: ", r"prompt: \d+ tokens, [\d.]+ tokens/s", r"generation: .* tokens/s"):
        assert re.search(f"^{line}", result.stderr, re.MULTILINE)


def test_run_samples_as_the_package_does_and_works_offline(command):
    options = {"max_tokens": 12, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 7}
    text = narrowgauge.load(CHAT_MODEL, device="cpu").generate("Once", chat=False, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = command(
        "run", CHAT_MODEL, "--prompt=Once", "--no-chat", "--device=cpu", *flags, HF_HUB_OFFLINE="1"
    )
    assert result.stdout == text + "\n"


def test_run_warns_that_top_k_needs_a_temperature(command):
    result = command("run", BASE_MODEL, "--prompt=One", "--max-tokens=1", "--top-k=5")
    assert result.returncode == 0, result.stderr
    assert re.search("^warning: top-k .* temperature 0", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_run_ends_quietly(ending):
    arguments = ["run", BASE_MODEL, "--prompt=One", "--max-tokens=1000", "--device=cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "narrowgauge", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.stderr.read().decode().splitlines()[-1].startswith("model: ")
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGPIPE)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file(command, folder, name):
    (folder / name).unlink(missing_ok=True)
    result = command("run", folder, "--prompt=Hi")
    assert_one_message(result, name)
    assert "loaded in" not in result.stderr


def test_a_truncated_file(command, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])
    assert_one_message(command("run", folder, "--prompt=Hi"), r"model\.safetensors.*truncated")


def test_an_unknown_architecture(command, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert_one_message(command("run", folder, "--prompt=Hi"), "mamba")


@pytest.mark.parametrize(
    ("flag", "pattern"),
    [
        ("--temperature=-1", "temperature"),
        ("--top-p=2", "top_p"),
        ("--prompt=" + "7" * 200, "202.*context.*160"),
        ("--max-context=2", "3.*context.*2"),
    ],
    ids=["temperature", "top-p", "long prompt", "short context"],
)
def test_run_refuses_before_it_loads(command, folder, flag, pattern):
    write_tokenizer(folder)
    result = command("run", folder, "--prompt=7", flag)
    assert_one_message(result, pattern)
    assert len(result.stderr.splitlines()) == 1


def test_run_says_when_it_has_no_chat_template(command, folder):
    def says_so(*flags):
        result = command("run", folder, "--prompt=7", "--max-tokens=1", *flags)
        assert result.returncode == 0, result.stderr
        return "no chat template" in result.stderr

    write_tokenizer(folder, chat_template="{{ messages[0].content }}")
    assert not says_so()
    (folder / "tokenizer_config.json").unlink()
    assert says_so()
    assert not says_so("--no-chat")


def test_run_prints_the_seed_that_it_drew(command, folder):
    write_tokenizer(folder)
    flags = ["run", folder, "--prompt=7", "--max-tokens=20", "--temperature=1"]
    first = command(*flags)
    (seed,) = re.findall(r"^seed: (\d+)$", first.stderr, re.MULTILINE)
    again = command(*flags, f"--seed={seed}")
    assert again.stdout == first.stdout
    assert "seed" not in again.stderr


def test_unused_tensors_draw_one_warning_and_are_all_listed(command, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
    unused = sorted(name for name in names if re.search(r"layers\.[1-9]", name))

    found = report(command("inspect", folder, "--device=cpu", "--json"))
    assert sorted(found["unused_tensors"]) == unused
    first = ", ".join(found["unused_tensors"][:3])
    assert found["warnings"] == [
        f"{len(unused)} tensors are not used by this model: {first} and {len(unused) - 3} more"
    ]


def test_reports_give_the_device_and_the_scheme_as_fields(command, folder):
    flags = ["--device=cpu", "--threads=1", "--scheme=w4a16", "--group-size=32", "--json"]
    inspected = report(command("inspect", folder, *flags, NARROWGAUGE_CPU_ISA="portable"))
    assert inspected["hardware"] == {"instruction_set": "portable", "threads": 1}
    assert inspected["projections"][0]["weights"]["block"] == [1, 32]
    timed = report(command("bench", "model", folder, *flags, "--prompt-tokens=2", "--tokens=1"))
    assert (inspected["device"], timed["device"], timed["hardware"]["threads"]) == ("cpu", "cpu", 1)
    assert timed["schemes"][timed["scheme"]]["weights"]["block"] == [1, 32]


@pytest.mark.parametrize(
    ("flag", "pattern"),
    [
        ("--scheme=w5a5", "unknown scheme 'w5a5'.*w8a8-int8"),
        ("--device=cuda", "(driver|GPU)"),
        ("--device=gpu", "gpu.*cuda"),
        ("--group-size=32", "needs a scheme"),
        ("--max-tokens=-1", "--max-tokens.*positive"),
        ("--revision=main", "is a folder"),
    ],
)
def test_a_bad_flag(command, folder, flag, pattern):
    assert_one_message(command("run", folder, "--prompt=Hi", flag, **NO_GPU), pattern)


def test_a_mistyped_folder(command, folder):
    assert_one_message(command("inspect", folder / "typo"), "typo: there is no such folder")
    assert_one_message(command("inspect", folder / "config.json"), "is a file")
    assert_one_message(command("inspect", "models/typo", HF_HUB_OFFLINE="1"), "neither a folder")


def test_inspect(command, folder):
    found = report(command("inspect", folder, "--scheme=w4a16", "--device=cpu", "--json"))
    layers = {each["name"]: (each["shape"], each["scheme"]) for each in found["projections"]}
    assert layers == {
        "qkv": ([160, 96], "w4a16"),
        "output": ([96, 96], "w4a16"),
        "gate_up": ([400, 96], "w4a16"),
        "down": ([96, 200], "w4a16"),
        "head": ([211, 96], "none"),
    }


def test_the_tests_know_every_scheme():
    assert _core.Scheme.names() == SCHEMES


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_runs_and_is_inspected(command, folder, scheme):
    words = tokenizers.models.WordLevel({f"<{token}>": token for token in range(211)}, "<0>")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    flags = [folder, "--device=cpu", f"--scheme={scheme}"]
    tokens = narrowgauge.load(folder, device="cpu", scheme=scheme).generate([7], max_tokens=3)

    result = command("run", *flags, "--prompt=<7>", "--no-chat", "--max-tokens=3")
    assert result.stdout.split() == [f"<{token}>" for token in tokens], result.stderr
    assert report(command("inspect", *flags, "--json"))["projections"][0]["scheme"] == scheme


def test_inspect_plans_for_an_absent_card(command, folder):
    result = command("inspect", folder, "--scheme=w8a8-fp8", "--card=h100", **NO_GPU)
    assert re.search(r"^device .*H100", result.stdout, re.MULTILINE)
    assert re.search(r"^gate_up +w8a8-fp8 .* 400 x 96", result.stdout, re.MULTILINE)


def test_doctor_reports_what_is_missing_and_succeeds(command):
    found = report(command("doctor", "--json", **NO_GPU))
    assert found["gpus"] == []
    assert found["nvrtc"]["version"].startswith("13.")
    assert found["cpu"]["instruction_set"] in command("doctor").stdout


def test_bench_linear_times_us_the_floor_and_a_peer(command):
    flags = ["--device=cpu", "--shape=300,576", "--rows=2", "--scheme=w8a8-int8", "--json"]
    measurements = report(command("bench", "linear", *flags))["measurements"]
    timed = [each for each in measurements if each["seconds"] > 0]
    assert [(each["subject"], each["prequantized"]) for each in timed] == [
        ("floor", False),
        ("narrowgauge", False),
        ("narrowgauge", True),
        ("torch F.linear", False),
    ]


def test_bench_linear_with_a_forced_kernel(command):
    layer = narrowgauge.Linear(narrowgauge.quantize(normal(64, 64), "none"))
    kernel = layer.explain(1, "float32").kernel
    flags = ["--device=cpu", "--shape=64,64", "--rows=1,4096", "--scheme=none", "--no-peers"]
    table = command("bench", "linear", *flags, "--kernel", kernel).stdout
    assert re.search(r"^none +narrowgauge +[\d.]+ +-$", table, re.MULTILINE)
    assert f"{kernel}: " in table
    assert_one_message(command("bench", "linear", *flags, "--kernel=nonesuch"), "nonesuch")


def test_bench_norm(command):
    flags = ["--device=cpu", "--rows=1,3", "--columns=100", "--no-peers"]
    table = command("bench", "norm", *flags).stdout
    assert re.search(r"^rows x columns +floor +narrowgauge$", table, re.MULTILINE)
    assert re.search(r"^3 x 100 +[\d.]+ +[\d.]+$", table, re.MULTILINE)


def test_bench_moe_times_us_the_floor_and_two_peers(command):
    flags = ["--device=cpu", "--shape=4,2,512,512", "--tokens=3", "--scheme=w8a16"]
    measurements = report(command("bench", "moe", *flags, "--json"))["measurements"]
    subjects = [each["subject"] for each in measurements if each["seconds"] > 0]
    assert subjects == ["floor", "narrowgauge", "Linear on as many bytes", "torch _grouped_mm"]
    refused = command("bench", "moe", "--device=cpu", "--shape=4,5,64,64")
    assert_one_message(refused, "top_k must be 1 to the 4 experts, got 5")


def test_bench_attention(command):
    flags = ["--device=cpu", "--heads=4,2,16", "--batch=2,70,70", "--batch=1,3,100"]
    seconds = report(command("bench", "attention", *flags, "--json"))["seconds"]
    assert all(each > 0 for each in seconds["narrowgauge"])
    assert seconds["torch"][0] > 0
    assert seconds["torch"][1] is None
    refused = command("bench", "attention", "--device=cpu", "--batch=1,9,8")
    assert "there are 8 and 9" in refused.stderr


def test_bench_attention_variants(command):
    flags = ["--device=cpu", "--heads=4,1,48", "--batch=5,1,90", "--no-peers"]
    table = command(
        "bench", "attention", *flags, "--ragged", "--kv-cache=fp8", "--latent=32", "--math=fast"
    ).stdout
    row = r"^5 x 1/90, ragged +4/1 x 48 +fp8, latent 32, fast +[\d.]+ +[\d.]+$"
    assert re.search(row, table, re.MULTILINE)
    refused = command("bench", "attention", *flags, "--latent=49")
    assert_one_message(refused, "must be 1 to 48, but is 49")


def test_bench_model(command, folder):
    flags = ["--device=cpu", "--prompt-tokens=8", "--tokens=2", "--repeats=1"]
    found = report(command("bench", "model", folder, *flags, "--peers", "--json"))
    assert found["share_of_floor"] == pytest.approx(
        found["generated_tokens_per_second"]
        * found["weight_bytes_per_token"]
        / found["read_bytes_per_second"]
    )
    assert found["peers"]["transformers"]["generated_tokens_per_second"] > 0

    result = command("bench", "model", "--random=smollm2-135m", "--head-scheme=w8a16", *flags)
    assert "head w8a16" in result.stdout
