"""`narrowgauge bench` as a whole, and its plots."""

import json
import sys
from types import SimpleNamespace

import pytest

from narrowgauge import DeviceError, InvalidArgument, _bench, _cli, _core
from narrowgauge._bench.linear import Workload, measure_peers
from narrowgauge._cli.bench import attention, linear, model, moe, norm, suite
from narrowgauge._cli.bench.chart import Bar

LINEAR = "linear --shape 256,512 --shape 512,256 --rows 1,3 --scheme w8a8-int8"
MOE = "moe --shape 4,2,256,256 --tokens 1,3 --scheme w8a16"
NORM = "norm --rows 1,3 --columns 100"
ATTENTION = "attention --heads 4,2,16 --batch 2,1,70"


@pytest.fixture
def bench(monkeypatch, capsys):
    """In this process, where the peers are missing. Gives what it prints."""
    finds_nothing = SimpleNamespace(util=SimpleNamespace(find_spec=lambda _: None))
    monkeypatch.setattr(_bench, "importlib", finds_nothing)

    def run(line):
        arguments = _cli._parser().parse_args(["bench", *line.split()])
        arguments.command(arguments)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("line", [*suite.GPU, *suite.HOST])
def test_each_published_benchmark_is_a_command(line):
    arguments = _cli._parser().parse_args(["bench", *line.split(), "--device=cpu", "--threads=1"])
    assert arguments.benchmark.__name__.endswith(line.split()[0])


def test_the_suite_reports_and_draws_all_but_what_does_not_fit(bench, monkeypatch, tmp_path):
    def refuse(_):
        raise DeviceError("no room")

    pytest.importorskip("matplotlib")
    monkeypatch.setattr(suite, "HOST", (NORM, "model", ATTENTION))
    monkeypatch.setattr(model, "measure", refuse)
    printed = bench(f"--device cpu --threads 1 --json --plot {tmp_path / 'all.svg'}")
    first, second, third = json.loads(printed)["benchmarks"]
    assert first["command"] == f"narrowgauge bench {NORM}"
    assert first["report"]["hardware"]["threads"] == 1
    assert second == {"command": "narrowgauge bench model", "refusal": "no room"}
    assert third["report"]["cases"][0]["batch"] == [2, 1, 70]
    drawing = (tmp_path / "all.svg").read_text()
    assert all(text in drawing for text in ("3 x 100", "2 x 1/70", "missing"))


def test_a_flag_before_the_name_is_not_lost(bench):
    with pytest.raises(InvalidArgument, match="--device must follow the benchmark's name"):
        bench("--device cpu norm")


def test_a_bar_of_linear_is_the_sum_over_shapes(bench):
    report = json.loads(bench(f"{LINEAR} --device cpu --json"))

    def total(subject):
        return sum(
            each["seconds"]
            for each in report["measurements"]
            if (each["scheme"], each["subject"], each["rows"]) == ("w8a8-int8", subject, 3)
            and not each["prequantized"]
        )

    (chart,) = linear.charts(report)
    bars = chart.panels["M=3"]
    assert list(bars) == ["w8a8-int8", "w8a8-int8, input already quantized", "torch"]
    assert bars["w8a8-int8"] == Bar(total("narrowgauge"), total("floor"))
    assert bars["torch"] == Bar(None, is_peer=True)


def test_the_bars_of_experts(bench):
    report = json.loads(bench(f"{MOE} --device cpu --json"))
    floor, ours, dense = (each["seconds"] for each in report["measurements"] if each["tokens"] == 3)
    (chart,) = moe.charts(report)
    assert chart.panels["T=3"] == {
        "w8a16": Bar(ours, floor),
        "w8a16: Linear on as many bytes": Bar(dense, is_peer=True),
        "torch": Bar(None, is_peer=True),
    }


@pytest.mark.parametrize(("benchmark", "line"), [(norm, NORM), (attention, ATTENTION)])
def test_the_bars_of_other_layers(bench, benchmark, line):
    report = json.loads(bench(f"{line} --device cpu --json"))
    (chart,) = benchmark.charts(report)
    seconds = report["seconds"]
    expected = list(map(Bar, seconds["narrowgauge"], seconds["floor"]))
    assert [panel["narrowgauge"] for panel in chart.panels.values()] == expected


def test_a_batch_reads_the_weights_once_a_step(bench, tiny):
    flags = "--device cpu --prompt-tokens 8 --tokens 2 --repeats 1 --batch 3 --json"
    report = json.loads(bench(f"model {tiny('llama')} {flags}"))
    (chart,) = model.charts(report)
    step = chart.panels["a step of generation"]["narrowgauge"]
    assert step.seconds == pytest.approx(3 / report["generated_tokens_per_second"])
    assert step.floor_seconds == pytest.approx(
        report["weight_bytes_per_token"] / report["read_bytes_per_second"]
    )


def test_humming_is_shown_as_missing(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setitem(sys.modules, "humming", None)
    workload = Workload(shapes=[(256, 256)], rows=[1], dtype="bfloat16", math="exact")
    *_, last = measure_peers(_core.Device.named("cuda"), workload, ["w4a8-fp8"], threads=1)
    assert (last.subject, last.refusal) == ("Humming w4a8-fp8", "humming is not installed")
