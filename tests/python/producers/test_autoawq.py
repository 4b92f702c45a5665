"""Checkpoints that AutoAWQ quantizes and saves, against its own dequantization."""

import awq
import pytest
import torch

import samples

CONFIGS = {
    "group-128": {"q_group_size": 128},
    "group-32": {"q_group_size": 32},
    "partly-converted": {"q_group_size": 64, "modules_to_not_convert": ["o_proj"]},
}


def write(name, folder):
    source = samples.write_source(folder / "source", torch.float16)
    model = awq.AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype=torch.float16)
    model.quantize(
        quant_config=CONFIGS[name],
        calib_data=samples.CALIBRATION.tolist(),
        max_calib_seq_len=samples.CALIBRATION.shape[1],
    )
    model.save_quantized(str(folder / "model"))

    tensors = samples.stored_tensors(folder / "model")
    for path in samples.modules_with("qweight", tensors):
        tensors[f"{path}.weight"] = awq.utils.packing_utils.dequantize_gemm(
            tensors[f"{path}.qweight"],
            tensors[f"{path}.qzeros"],
            tensors[f"{path}.scales"].float(),  # It computes in the type of the scales.
            bits=4,
            group_size=CONFIGS[name]["q_group_size"],
        ).T
    return samples.Sample(folder / "model", samples.float_model(source, tensors))


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_producer(name, tmp_path, command):
    samples.check(write(name, tmp_path), command)
