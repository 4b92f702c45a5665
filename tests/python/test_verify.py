import pytest

import oracles
from checkpoints import change_tensor

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_the_table_lists_every_layer(command, tiny):
    result = command("verify", tiny("gpt2"), "--device", "cpu", "--tokens", 3)
    assert result.returncode == 0
    lines = result.stdout.splitlines()
    assert [line.split("agrees")[0].strip() for line in lines[1:-2]] == [
        "embedding",
        *(f"block {block} {part}" for block in (0, 1) for part in ("attention", "mlp")),
        "head",
    ]
    assert lines[-1] == "All 6 layers agree with the reference on 3 tokens."


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("math", ["exact", "fast"])
@pytest.mark.parametrize("scheme", oracles.SCHEMES)
def test_sound_kernels_pass(verify, tiny, scheme, math, dtype, device):
    flags = ["--scheme", scheme, "--head-scheme", scheme, "--math", math, "--dtype", dtype]
    status, report, _ = verify(tiny("llama"), "--device", device, *flags)
    assert (status, report["first_divergence"]) == (0, None)


def swap_halves(tensor):
    return tensor.roll(tensor.shape[-1] // 2, dims=-1)


def drop_last_columns(tensor):
    tensor[:, -32:] = 0
    return tensor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("tensor", "change", "flags", "layer"),
    [
        ("model.embed_tokens", lambda x: x * 1.0001, "", "embedding"),
        ("model.layers.1.self_attn.k_proj", lambda x: x * 1.001, "", "block 1 attention"),
        ("model.layers.0.mlp.down_proj", lambda x: x * 1.1, "--dtype bfloat16", "block 0 mlp"),
        ("model.layers.1.mlp.up_proj", lambda x: x * 1.2, "--scheme w8a8-int8", "block 1 mlp"),
        ("model.layers.1.mlp.down_proj", drop_last_columns, "--scheme w8a8-fp8", "block 1 mlp"),
        ("model.layers.0.self_attn.v_proj", swap_halves, "--scheme nvfp4", "block 0 attention"),
        ("lm_head", lambda x: x * 1.001, "", "head"),
    ],
)
def test_a_fault_is_found_in_its_own_layer(
    verify, with_fault, tiny, tensor, change, flags, layer, device
):
    with_fault(f"{tensor}.weight", change)
    status, report, message = verify(tiny("llama"), "--device", device, *flags.split())
    assert (status, report["first_divergence"]) == (1, layer)
    assert [entry["name"] for entry in report["layers"] if entry["diverges"]] == [layer]
    assert f"{layer} diverges from the reference" in message


def test_a_fault_in_one_token_is_enough(verify, with_fault, tiny):
    _, sound, _ = verify(tiny("gpt2"), "--device", "cpu")

    def move_one_position(table):
        table[37] += 0.01
        return table

    with_fault("transformer.wpe.weight", move_one_position)
    status, report, message = verify(tiny("gpt2"), "--device", "cpu")
    assert (status, report["layers"][0]["median"]["error"]) == (1, 0)
    assert "embedding diverges from the reference: the error of token 37" in message
    assert report["layers"][1:] == sound["layers"][1:]


def test_an_overflow_is_named_and_ends_the_check(verify, folder):
    change_tensor(folder, "model.layers.0.mlp.down_proj.weight", lambda x: x * 1e6)
    status, report, message = verify(folder, "--device", "cpu", "--dtype", "float16")
    assert (status, report["first_divergence"]) == (1, "block 0 mlp")
    assert report["layers"][-1]["worst"]["error"] is None
    assert "block 0 mlp overflows float16" in message


def test_more_tokens_than_the_context_are_refused(command, tiny):
    result = command("verify", tiny("llama"), "--device", "cpu", "--tokens", 161)
    assert (result.returncode, result.stdout) == (1, "")
    assert "context of 160" in result.stderr
