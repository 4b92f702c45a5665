"""Small torch modules with random weights, as oracles for single layers."""

import torch
import transformers


def randomized(module):
    """Scores come out about 3 apart, and no parameter is left at 0 or 1."""
    torch.manual_seed(0)
    for name, parameter in module.requires_grad_(False).named_parameters():
        is_product = parameter.ndim == 2 and "norm" not in name and "relative" not in name
        parameter.normal_(std=1.5 / parameter.shape[1] ** 0.5 if is_product else 1.2)
    return module.eval()


def attention_in(model):
    names = ("self_attn", "self_attention", "attn", "SelfAttention", "self")
    return next(module for name, module in model.named_modules() if name.split(".")[-1] in names)


def traced(model, module, x, **arguments):
    """What enters and leaves a module when the whole model runs, with its own masks and tables."""
    seen = []

    def record(_, args, kwargs, output):
        seen.extend([args[0] if args else kwargs["hidden_states"], output[0]])

    with module.register_forward_hook(record, with_kwargs=True):
        model(inputs_embeds=x, use_cache=False, **arguments)
    return seen


def model_of(kind, implementation="eager", **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return randomized(
        transformers.AutoModel.from_config(config, attn_implementation=implementation)
    )
