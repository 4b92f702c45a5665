"""Quantizers work on linear modules, so they first take transformers' stacks of experts apart."""

import torch

import mixture_families


def linear(weight, bias):
    module = torch.nn.Linear(*weight.shape[::-1], bias=bias is not None, dtype=weight.dtype)
    module.weight.data.copy_(weight)
    if bias is not None:
        module.bias.data.copy_(bias)
    return module


class Expert(torch.nn.Module):
    def __init__(self, stacks, index):
        super().__init__()
        gate_up, down = stacks.gate_up_proj[index], stacks.down_proj[index]
        self.interleaved = not stacks.is_concatenated
        if self.interleaved:
            biases = stacks.gate_up_proj_bias[index]
            self.gate_proj, self.up_proj = (linear(gate_up.T[i::2], biases[i::2]) for i in (0, 1))
            self.down_proj = linear(down.T, stacks.down_proj_bias[index])
        else:
            self.gate_proj, self.up_proj = (linear(half, None) for half in gate_up.chunk(2))
            self.down_proj = linear(down, None)
        self.apply_gate = stacks._apply_gate

    def forward(self, x):
        halves = torch.stack([self.gate_proj(x), self.up_proj(x)], -1 if self.interleaved else -2)
        return self.down_proj(self.apply_gate(halves.flatten(-2)))


class LinearExperts(torch.nn.ModuleList):
    def forward(self, x, ids, weights):
        y = torch.zeros_like(x)
        for index in ids.unique().tolist():
            tokens, slots = torch.where(ids == index)
            y[tokens] += (self[index](x[tokens]) * weights[tokens, slots, None]).to(y.dtype)
        return y


def load_with_linear_experts(folder, dtype=torch.float32):
    model = mixture_families.load(folder, dtype)
    for layer in model.model.layers:
        if (stacks := getattr(layer.mlp, "experts", None)) is not None:
            experts = (Expert(stacks, index) for index in range(stacks.num_experts))
            layer.mlp.experts = LinearExperts(experts)
    return model
