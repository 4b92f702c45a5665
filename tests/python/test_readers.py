"""Where readers of quantized tensors go wrong, one module at a time."""

import json

import numpy as np
import pytest
import torch

import stored
from narrowgauge import CheckpointError
from stored import AWQ, FP8, GPTQ, INT4, NVFP4, Integers, Module, compressed_config, modelopt_config

N, K = 64, 160
NAME = "layers.0.mlp.gate_proj"


@pytest.fixture
def read(tmp_path):
    """From a config and a module to its values. There must be no warning but the one given."""

    def values(config, module, warning=None):
        tensors, warnings = stored.dequantized(stored.write(tmp_path, config, {NAME: module}))
        assert [warning in each for each in warnings] == ([True] if warning else []), warnings
        assert list(tensors) == [f"{NAME}.weight"]
        return tensors[f"{NAME}.weight"]

    return values


def nvfp4(outer_name, outer):
    codes, values = stored.fp4_codes(N, K)
    scales = torch.arange(N * K // 16).reshape(N, -1).remainder(13).to(torch.float8_e4m3fn)
    codes_name = ".weight_packed" if "global" in outer_name else ".weight"
    tensors = {codes_name: codes, ".weight_scale": scales, outer_name: np.float32([outer])}
    return Module(tensors, values * scales.float().numpy().repeat(16, 1))


def mxfp4(exponents):
    codes, values = stored.fp4_codes(N, K)
    scales = np.resize(np.uint8(exponents), (N, K // 32))
    tensors = {".weight_packed": codes, ".weight_scale": scales}
    return Module(
        tensors, np.ldexp(values, np.minimum(scales, 250).astype(int).repeat(32, 1) - 127)
    )


MXFP4 = compressed_config({"num_bits": 4, "type": "float", "group_size": 32})
ACT_ORDER = {**GPTQ, "desc_act": True}

FORMATS = {
    "gptq": lambda: (ACT_ORDER, stored.gptq(Integers.random(N, K, act_order=True))),
    "awq": lambda: (AWQ, stored.awq(Integers.random(N, K))),
    "compressed": lambda: (compressed_config(INT4), stored.compressed(Integers.random(N, K))),
    "modelopt": lambda: (
        modelopt_config("w4a16_awq", group_size=32),
        stored.modelopt_int4(Integers.random(N, K, symmetric=True)),
    ),
    "fp8": lambda: (FP8, stored.fp8(N, K)),
    "fbgemm": lambda: ({"quant_method": "fbgemm_fp8"}, stored.fp8(N, K, (1, K))),
    "qserve": lambda: (None, stored.qserve(N, K)),
    "qserve-groups": lambda: (None, stored.qserve(N, K, 32)),
    "mxfp4": lambda: (MXFP4, mxfp4([120, 127, 131])),
}


def each_tensor(is_wanted=lambda suffix: True):
    names = ((kind, suffix) for kind, make in FORMATS.items() for suffix in make()[1].tensors)
    return pytest.mark.parametrize(("kind", "suffix"), [n for n in names if is_wanted(n[1])])


def rejected(suffix, cause):
    return pytest.raises(CheckpointError, match=rf'model\.safetensors: .*"{NAME}{suffix}".*{cause}')


@pytest.mark.parametrize("kind", FORMATS)
def test_packings_that_look_alike_are_told_apart(read, kind):
    config, module = FORMATS[kind]()
    np.testing.assert_array_equal(read(config, module), module.values)


@each_tensor()
def test_a_missing_tensor_is_named(read, kind, suffix):
    config, module = FORMATS[kind]()
    del module.tensors[suffix]
    with rejected(suffix, "is missing"):
        read(config, module)


@each_tensor()
@pytest.mark.parametrize("change", ["one more", "three axes", "type"])
def test_a_wrong_shape_or_type_is_named(read, kind, suffix, change):
    config, module = FORMATS[kind]()
    tensor = torch.as_tensor(module.tensors[suffix])
    module.tensors[suffix] = {
        "one more": lambda: torch.cat([tensor, tensor[:1]]),
        "three axes": lambda: torch.stack([tensor, tensor]),
        "type": lambda: torch.ones(tensor.shape, dtype=torch.int16),
    }[change]()
    if (kind, suffix, change) == ("fp8", ".weight", "one more"):
        assert read(config, module).shape == (N + 1, K)
        return
    with rejected(suffix, ""):
        read(config, module)


@each_tensor(lambda suffix: "scale" in suffix and "s2" not in suffix)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_named(read, kind, suffix, value):
    config, module = FORMATS[kind]()
    module.tensors[suffix].flat[-1] = 255 if kind == "mxfp4" else value
    with rejected(suffix, "must be finite"):
        read(config, module)


def test_a_qserve_zero_must_be_a_multiple_of_its_scale(read):
    module = stored.qserve(N, K, 32)
    module.tensors[".s2_scales"][0, 0], module.tensors[".s2_zeros"][0, 0] = 2, -3
    with rejected(".s2_zeros", "no zero of 0 to 15"):
        read(None, module)


def test_stacked_experts_come_out_transposed(tmp_path):
    codes, values = stored.fp4_codes(3 * N, K)
    tensors = {
        "_blocks": codes.reshape(3, N, -1, 16),
        "_scales": np.full((3, N, K // 32), 128, np.uint8),
    }
    config = {"quant_method": "mxfp4"}
    plain, _ = stored.dequantized(stored.write(tmp_path, config, {NAME: Module(tensors, values)}))
    np.testing.assert_equal(plain, {NAME: 2 * values.reshape(3, N, K).swapaxes(1, 2)})

    tensors["_scales"] = tensors["_scales"][:2]
    with rejected("_scales", "has shape"):
        stored.dequantized(stored.write(tmp_path, config, {NAME: Module(tensors, values)}))


def test_a_nan_code_is_named(read):
    module = stored.fp8(N, K)
    module.tensors[".weight"].view(torch.uint8)[3, 5] = 0xFF
    with rejected(".weight", "NaN"):
        read(FP8, module)


@pytest.mark.parametrize("group", [-1, K // 32, 2**31 - 1])
def test_a_group_out_of_range_is_named(read, group):
    config, module = FORMATS["gptq"]()
    module.tensors[".g_idx"][7] = group
    with rejected(".g_idx", f"0 to 4, but holds {group} at element 7"):
        read(config, module)


def test_the_tensors_decide_on_act_order(read):
    scrambled = stored.gptq(Integers.random(N, K, act_order=True))
    np.testing.assert_array_equal(read({**GPTQ, "desc_act": False}, scrambled), scrambled.values)
    plain = stored.gptq(Integers.random(N, K))
    del plain.tensors[".g_idx"]
    for config in (GPTQ, {**ACT_ORDER, "static_groups": True}):
        np.testing.assert_array_equal(read(config, plain), plain.values)


def test_zero_and_negative_scales_are_values_like_any_other(read):
    weight = Integers.random(N, K)
    weight.scales[::2] *= -1
    weight.scales[5] = 0
    np.testing.assert_array_equal(read(GPTQ, stored.gptq(weight)), weight.values)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq_zeros_of_every_value(read, bits, version):
    weight = Integers.random(N, K, bits)
    weight.zeros = np.resize(np.arange(2**bits), weight.zeros.shape)
    config = {**GPTQ, "bits": bits, "checkpoint_format": ["gptq", "gptq_v2"][version - 1]}
    np.testing.assert_array_equal(read(config, stored.gptq(weight, version)), weight.values)


@pytest.mark.parametrize(
    ("quantizer", "word"),
    [
        ("gptqmodel:0.9.0", 0x7777776F),
        ("gptqmodel:0.8.1", 0x7777777F),
        ("autogptq:1.0", 0x7777777F),
    ],
)
def test_a_gptq_zero_of_0_borrows_only_where_its_writer_did(read, quantizer, word):
    weight = Integers.random(8, 32, symmetric=True)
    weight.zeros[0] = 0
    module = stored.gptq(weight)
    module.tensors[".qzeros"] = np.int32([[word]])
    config = {**GPTQ, "meta": {"quantizer": [quantizer]}}
    np.testing.assert_array_equal(read(config, module), weight.values)


@pytest.mark.parametrize(("label", "version"), [("gptq", 2), ("gptq_v2", 1)])
def test_symmetric_zeros_give_a_wrong_label_away(read, label, version):
    module = stored.gptq(Integers.random(N, K, symmetric=True), version)
    values = read({**GPTQ, "sym": True, "format": label}, module, f"says format {label},")
    np.testing.assert_array_equal(values, module.values)


def test_the_side_file_of_gptq_counts_beside_the_config(read, tmp_path):
    module = stored.gptq(Integers.random(N, K), version=2)
    side_file = tmp_path / "quantize_config.json"
    side_file.write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    np.testing.assert_array_equal(read(GPTQ, module), module.values)
    with pytest.raises(CheckpointError, match=r'quantize_config\.json: "checkpoint_format".*agree'):
        read({**GPTQ, "format": "gptq"}, module)

    side_file.write_text(json.dumps({"rotation": "hadamard"}))
    with pytest.raises(CheckpointError, match=r'quantize_config\.json: "rotation"'):
        read(GPTQ, module)


def test_the_first_dynamic_rule_that_matches_the_start_wins(read, tmp_path):
    module = stored.gptq(Integers.random(N, K, bits=8, group_size=64))
    rules = {
        "mlp": {"bits": 2},
        r"+:layers\.\d+\.(?!self_attn)": {"bits": 8, "group_size": 64},
        "+:.*": {"bits": 3},
    }
    config = {**GPTQ, "dynamic": rules}
    np.testing.assert_array_equal(read(config, module), module.values)

    # As transformers sorts them, beside the producer's own file.
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    in_order = {**GPTQ, "dynamic": dict(sorted(rules.items()))}
    np.testing.assert_array_equal(read(in_order, module), module.values)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?<!mlp)gate", "look-behind"),
        ("(?i)MLP", "inline flags"),
        (r"(a)\1", "escape"),
        ("(" * 100_000, "nested"),
        ("((a{999}){999}){999}", "steps"),
        ("*.mlp", "repeat follows nothing"),
    ],
    ids=lambda text: text[:20],
)
def test_a_pattern_that_cannot_be_matched_is_refused(read, pattern, cause):
    module = stored.gptq(Integers.random(N, K))
    for config in (
        {**GPTQ, "dynamic": {pattern: {}}},
        compressed_config(INT4, ignore=[f"re:{pattern}"]),
    ):
        with pytest.raises(CheckpointError, match=rf"config\.json: .*{cause}"):
            read(config, module)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (N,), (N, 1)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [".weight_scale", ".weight_scale_inv"])
def test_scales_multiply_in_any_shape_and_type(read, shape, dtype, name):
    module = stored.fp8(N, K, (1, K) if N in shape else None, name)
    module.tensors[name] = torch.from_numpy(module.tensors[name]).reshape(shape).to(dtype)
    np.testing.assert_array_equal(read(FP8, module), module.values)


def test_a_scale_under_both_of_its_names_is_refused(read):
    module = stored.fp8(N, K)
    module.tensors[".weight_scale_inv"] = 1 / module.tensors[".weight_scale"]
    with rejected(".weight_scale_inv", "two scales"):
        read(FP8, module)


def test_one_global_scale_divides_and_the_other_multiplies(read):
    divided, multiplied = nvfp4(".weight_global_scale", 4), nvfp4(".weight_scale_2", 4)
    np.testing.assert_array_equal(read(compressed_config(NVFP4), divided), divided.values / 4)
    np.testing.assert_array_equal(read(modelopt_config("NVFP4"), multiplied), multiplied.values * 4)
    with rejected(".weight_global_scale", "divisor"):
        read(compressed_config(NVFP4), nvfp4(".weight_global_scale", 0))


def test_the_exponent_byte_0_is_not_the_scale_0(read):
    module = mxfp4([0])
    assert np.abs(module.values).max() == 6 * 2.0**-127
    np.testing.assert_array_equal(read(MXFP4, module), module.values)


def test_a_block_has_the_size_that_the_config_gives(read):
    module = stored.fp8(576, 200, (128, 128), ".weight_scale_inv")
    config = {**FP8, "weight_block_size": [128, 128]}
    np.testing.assert_array_equal(read(config, module), module.values)


def test_a_pre_quant_scale_is_folded_in(read):
    config, module = FORMATS["modelopt"]()
    factors = np.linspace(0.5, 2, K).astype(np.float16)
    module.tensors[".pre_quant_scale"] = factors
    np.testing.assert_array_equal(read(config, module), module.values * factors)


@pytest.mark.parametrize(
    ("last", "activation"), [("c_proj", "act"), ("dense_4h_to_h", "gelu_impl")]
)
def test_the_scales_of_an_awq_activation_are_folded_in(tmp_path, last, activation):
    module = stored.awq(Integers.random(N, K))
    scales = np.resize(np.float16([0.5, 1, 4]), K)
    modules = {"mlp.first": module, f"mlp.{last}": module}
    folder = stored.write(tmp_path, AWQ, modules, plain={f"mlp.{activation}.scales": scales})
    expected = {"mlp.first.weight": module.values, f"mlp.{last}.weight": module.values / scales}
    np.testing.assert_equal(stored.dequantized(folder), (expected, []))


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_odd_widths_straddle_words_or_not(read, bits):
    def padded(fields):
        per_word = 32 // bits
        fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % per_word)])
        return stored.words(fields.reshape(-1, per_word), bits).reshape(len(fields), -1)

    weight = Integers.random(N, K, bits)
    module = stored.compressed(weight)
    config = compressed_config({**INT4, "num_bits": bits})
    np.testing.assert_array_equal(read(config, module), weight.values)
    module.tensors[".weight_packed"] = padded(weight.codes)
    module.tensors[".weight_zero_point"] = padded(weight.zeros.T).T
    np.testing.assert_array_equal(read(config, module), weight.values)


def test_a_name_is_preferred_to_a_pattern_and_that_to_a_class(read):
    module = stored.compressed(Integers.random(N, K))
    right, wrong = {"weights": INT4}, {"weights": {"num_bits": 8, "strategy": "channel"}}
    for better, worse in ((NAME, "re:.*"), ("re:.*gate", "re:layers"), ("re:layers", "Linear")):
        groups = {"a": {**wrong, "targets": [worse]}, "b": {**right, "targets": [better]}}
        config = {**compressed_config(INT4), "config_groups": groups}
        np.testing.assert_array_equal(read(config, module), module.values)


def test_a_report_of_sparsity_is_no_obstacle(read):
    config, module = FORMATS["compressed"]()
    config["sparsity_config"] = {"format": "dense", "global_sparsity": 0.01}
    np.testing.assert_array_equal(read(config, module), module.values)


def test_a_preset_stands_for_a_group(read):
    module = stored.compressed(Integers.random(N, K, group_size=128))
    config = {**compressed_config(INT4), "config_groups": {"W4A16_ASYM": ["Linear"]}}
    np.testing.assert_array_equal(read(config, module), module.values)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "checkpoint_format"),
        ({**GPTQ, "is_marlin_format": True}, "is_marlin_format"),
        ({**GPTQ, "pack_dtype": "int16"}, "pack_dtype"),
        ({**GPTQ, "bits": 5}, "bits"),
        ({**GPTQ, "group_size": 0}, "group_size"),
        ({**GPTQ, "checkpoint_format": "gptq", "format": "gptq_v2"}, "format"),
        ({**GPTQ, "rotation": "hadamard"}, "rotation"),
        ({**GPTQ, "adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ({**AWQ, "rotation": "random"}, "rotation"),
        ({**AWQ, "version": "gemv"}, "version"),
        ({**FP8, "weight_block_size": [128]}, "weight_block_size"),
        (modelopt_config("NVFP4_SVD"), "quant_algo"),
        (compressed_config(INT4, format="marlin-24"), "format"),
        (compressed_config(INT4, sparsity_config={"format": "sparse-bitmask"}), "sparsity_config"),
        (compressed_config(INT4, transform_config={"config_groups": {}}), "transform_config"),
    ],
)
def test_a_layout_that_is_not_read_is_refused_by_name(read, config, key):
    with pytest.raises(CheckpointError, match=rf'config\.json: "quantization_config\.{key}"'):
        read(config, stored.gptq(Integers.random(N, K)))


@pytest.mark.parametrize(
    ("file", "settings", "kind"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "awq"),
        ("hf_quant_config.json", {"quantization": FORMATS["modelopt"]()[0]}, "modelopt"),
    ],
)
def test_a_side_file_may_declare_the_quantization(read, tmp_path, file, settings, kind):
    _, module = FORMATS[kind]()
    with pytest.raises(CheckpointError, match="seems quantized"):
        read(None, module)
    (tmp_path / file).write_text(json.dumps(settings))
    np.testing.assert_array_equal(read(None, module), module.values)
