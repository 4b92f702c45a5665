"""Loads any compressed-tensors checkpoint of `narrowgauge quantize`, without narrowgauge.

A plain `from_pretrained` decodes only Linear modules and some formats of experts. Here
compressed-tensors decodes every module first, and transformers loads the result as the weight-only
model.

python examples/transformers_load.py FOLDER "The capital of France is"
"""

import re
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_quantizable_tensors

Tensors = dict[str, torch.Tensor]

RUN_TIME_SCALE = re.compile(r"\.(input_(global_)?scale|input_zero_point|[kv]_scale)$")


def load(folder: Path) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] != "compressed-tensors":
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    quantization = QuantizationConfig.model_validate(vars(config).pop("quantization_config"))
    tensors = {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(file).items()
        if not RUN_TIME_SCALE.search(name)
    }
    for module, weight in take_decoded(tensors, quantization).items():
        is_conv1d = config.model_type == "gpt2" and module != "lm_head"
        tensors[f"{module}.weight"] = weight.T.contiguous() if is_conv1d else weight
    if config.model_type == "gpt_oss":
        stack_experts(tensors, config.num_local_experts)

    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class.from_pretrained(None, config=config, state_dict=tensors)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def take_decoded(tensors: Tensors, quantization: QuantizationConfig) -> Tensors:
    """Removes the codes and scales, and returns each module's `[N, K]` weight."""
    weights = {}
    for scheme in quantization.config_groups.values():
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        parts = compressor.compression_param_names(scheme)
        modules = match_quantizable_tensors(
            tensors, quantization.ignore, scheme.targets, param_targets=["weight_scale"]
        )
        for module, _ in modules:
            stored = {part: tensors.pop(f"{module}.{part}") for part in parts}
            weights[module] = compressor.decompress(stored, scheme)["weight"]
    return weights


def stack_experts(tensors: Tensors, experts: int) -> None:
    """transformers takes gpt-oss's only as `[experts, K, N]`, with gate and up in turn."""
    first = ".0.down_proj.weight"
    for block in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            gate, up, down = (
                torch.stack([tensors.pop(f"{block}.{n}.{name}.{kind}").t() for n in range(experts)])
                for name in ("gate_proj", "up_proj", "down_proj")
            )
            tensors[f"{block}.gate_up_proj{suffix}"] = torch.stack([gate, up], -1).flatten(-2)
            tensors[f"{block}.down_proj{suffix}"] = down


if __name__ == "__main__":
    path, prompt = sys.argv[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = load(Path(path)).generate(**inputs, max_new_tokens=16, do_sample=False)
    print(tokenizer.decode(tokens[0]))
