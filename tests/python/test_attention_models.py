"""The attention of known models, composed from options and compared with transformers."""

import copy
import dataclasses
import functools

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.models.mllama.modeling_mllama import MllamaTextCrossAttention

from attending import DEVICES, Sequence, cache_for, in_chunks, linear, on
from modules import attention_in, model_of, randomized, traced
from narrowgauge import Adapter, AdapterPart, AttentionBatch, CrossAttention, SelfAttention
from narrowgauge.attention import (
    AlibiBias,
    InnerNorm,
    Mask,
    Options,
    PairBias,
    Projections,
    QueryKeyNorm,
    RelativeBias,
    Rope,
    Score,
    alibi_slopes,
)
from narrowgauge.weights import reorder_head_major_qkv
from oracles import normal, relative_error

pytestmark = pytest.mark.parametrize("device", DEVICES)

HEADS, SHARED, SIZE, TOKENS, BASE = 6, 2, 16, 45, 300.0
HIDDEN = HEADS * SIZE
ENDS = [21, 22, 23, TOKENS]
EXACT = 2e-5
X = torch.from_numpy(normal(1, TOKENS, HIDDEN))
FACTORS = {
    "short_factor": [1 + i / 9 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
# Three axes that differ, as an image's patches have.
POSITIONS = np.random.default_rng(0).integers(0, 40, (3, TOKENS))


def linears(device, *modules):
    return [linear(device, module.weight, module.bias) for module in modules]


def projections_of(module, device):
    if hasattr(module, "query_key_value"):
        fused = module.query_key_value
        weight, bias = (reorder_head_major_qkv(each, HEADS) for each in (fused.weight, fused.bias))
        return Projections([linear(device, weight, bias)], *linears(device, module.dense))
    output = getattr(module, "o_proj", None) or module.out_proj
    inputs = linears(device, module.q_proj, module.k_proj, module.v_proj)
    return Projections(inputs, *linears(device, output))


def rope(width=SIZE, **options):
    return {"rope": Rope(width, base=BASE, **options)}


def norm(query, key, **options):
    return {"norm": QueryKeyNorm(query.weight, key.weight, epsilon=0.1, **options)}


def rule(name, **parameters):
    return {"rope_parameters": {"rope_type": name, "rope_theta": BASE, **parameters}}


def stretched(name, **parameters):
    return rule(name, factor=4.0, original_max_position_embeddings=32, **parameters)


@dataclasses.dataclass
class Decoder:
    kind: str
    settings: dict
    options: object
    """From the module to ours."""
    shared: int = SHARED
    positions: object = None


YARN = Rope.Yarn(4, 32)
DECODERS = {
    "llama": Decoder("llama", {"attention_bias": True}, lambda _: rope()),
    "multi_query": Decoder("llama", {}, lambda _: rope(), shared=1),
    "qwen2": Decoder("qwen2", {}, lambda _: rope()),
    "olmo": Decoder("olmo", {"clip_qkv": 1.5}, lambda _: {**rope(), "clip": 1.5}),
    "qwen3": Decoder("qwen3", {}, lambda m: {**rope(), **norm(m.q_norm, m.k_norm)}),
    "olmo2": Decoder(
        "olmo2", {}, lambda m: {**rope(), **norm(m.q_norm, m.k_norm, span="all_heads")}
    ),
    "cohere": Decoder(
        "cohere",
        {"use_qk_norm": True},
        lambda m: {
            **rope(pairing="adjacent"),
            **norm(m.q_norm, m.k_norm, kind="layer", span="distinct_heads"),
        },
    ),
    "persimmon": Decoder(
        "persimmon",
        rule("default", partial_rotary_factor=0.5),
        lambda m: {
            **rope(8),
            **norm(
                m.q_layernorm,
                m.k_layernorm,
                kind="layer",
                query_bias=m.q_layernorm.bias,
                key_bias=m.k_layernorm.bias,
            ),
        },
        shared=HEADS,
    ),
    "bitnet": Decoder("bitnet", {}, lambda _: rope()),
    "stablelm": Decoder("stablelm", rule("default", partial_rotary_factor=0.25), lambda _: rope(4)),
    "gptj": Decoder(
        "gptj", {"rotary_dim": 6}, lambda _: {"rope": Rope(6, pairing="adjacent")}, shared=HEADS
    ),
    "granite": Decoder(
        "granite", {"attention_multiplier": 0.4}, lambda _: {**rope(), "score": Score(scale=0.4)}
    ),
    "mistral": Decoder(
        "mistral", {"sliding_window": 9}, lambda _: {**rope(), "mask": Mask(window=9)}
    ),
    "gemma2": Decoder(
        "gemma2",
        {"sliding_window": 20, "query_pre_attn_scalar": 25, "attn_logit_softcapping": 4.0},
        lambda _: {**rope(), "score": Score(scale=0.2, softcap=4), "mask": Mask(window=20)},
    ),
    "gemma3_local": Decoder(
        "gemma3_text",
        {"sliding_window": 20, "query_pre_attn_scalar": 25, "rope_parameters": None},
        lambda m: {
            "norm": QueryKeyNorm(1 + m.q_norm.weight, 1 + m.k_norm.weight, epsilon=0.1),
            "rope": Rope(SIZE),
            "score": Score(scale=0.2),
            "mask": Mask(window=20),
        },
    ),
    "gpt_oss": Decoder(
        "gpt_oss",
        {
            "sliding_window": 5,
            "num_local_experts": 4,
            **stretched("yarn", truncate=False),
        },
        lambda m: {
            **rope(scaling=dataclasses.replace(YARN, whole_pairs=False)),
            "score": Score(sinks=m.sinks),
            "mask": Mask(window=5),
        },
    ),
    "linear": Decoder("llama", rule("linear", factor=3.0), lambda _: rope(scaling=Rope.Linear(3))),
    "dynamic": Decoder(
        "llama",
        {**rule("dynamic", factor=3.0), "max_position_embeddings": 16},
        lambda _: rope(scaling=Rope.Dynamic(3, 16)),
    ),
    "llama3": Decoder(
        "llama",
        stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
        lambda _: rope(scaling=Rope.Llama3(4, 32)),
    ),
    "yarn": Decoder("llama", stretched("yarn"), lambda _: rope(scaling=YARN)),
    "yarn_mscale": Decoder(
        "llama",
        stretched("yarn", mscale=2.0, mscale_all_dim=0.5),
        lambda _: rope(scaling=YARN, amplitude=YARN.gain(2) / YARN.gain(0.5)),
    ),
    "longrope": Decoder(
        "llama",
        stretched("longrope", **FACTORS),
        lambda _: rope(scaling=Rope.LongRope(*FACTORS.values(), 32, factor=4)),
    ),
    "qwen2_vl": Decoder(
        "qwen2_vl_text",
        rule("default", mrope_section=[2, 3, 3]),
        lambda _: rope(sections=[2, 3, 3]),
        positions=POSITIONS,
    ),
    "qwen3_vl": Decoder(
        "qwen3_vl_text",
        rule("default", mrope_section=[4, 2, 2]),
        lambda m: {**rope(sections=[4, 2, 2], interleaved=True), **norm(m.q_norm, m.k_norm)},
        positions=POSITIONS,
    ),
    "falcon_alibi": Decoder(
        "falcon",
        {"alibi": True, "multi_query": False, "bias": True, "implementation": "sdpa"},
        lambda _: {"score": Score(bias=AlibiBias(alibi_slopes(HEADS) / SIZE**0.5))},
        shared=HEADS,
    ),
}


@functools.cache
def decoder_model(name):
    case = DECODERS[name]
    settings = {
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "intermediate_size": 8,
        "vocab_size": 8,
        "num_attention_heads": HEADS,
        "num_key_value_heads": case.shared,
        "max_position_embeddings": 128,
        **({} if case.kind == "falcon" else {"head_dim": SIZE}),
        **dict.fromkeys(["rms_norm_eps", "layer_norm_eps"], 0.1),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        **rule("default"),
    }
    return model_of(case.kind, **{**settings, **case.settings})


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(device, name):
    case, model = DECODERS[name], decoder_model(name)
    module = attention_in(model)
    given = (
        {} if case.positions is None else {"position_ids": torch.tensor(case.positions)[:, None]}
    )
    [x], [expected] = traced(model, module, X, **given)

    options = Options(HEADS, SIZE, key_value_heads=case.shared, **case.options(module))
    inner = getattr(module, "attn_sub_norm", None)
    inner_norm = inner and InnerNorm(inner.weight, epsilon=0.1)
    layer = SelfAttention(options, projections_of(module, device), inner_norm=inner_norm)

    def describe(rows):
        positions = None if case.positions is None else case.positions[:, rows]
        return {"planned_length": TOKENS, "positions": positions}

    assert relative_error(in_chunks(layer, [on(device, x)], ENDS, describe), expected) < EXACT


def test_bloom(device):
    model = model_of("bloom", hidden_size=HIDDEN, n_head=HEADS, n_layer=1, vocab_size=8)
    module = attention_in(model)
    [x], [with_residual] = traced(model, module, X)
    options = Options(HEADS, SIZE, score=Score(bias=AlibiBias(alibi_slopes(HEADS))))
    output = in_chunks(
        SelfAttention(options, projections_of(module, device)), [on(device, x)], ENDS
    )
    assert relative_error(output, with_residual - model.word_embeddings_layernorm(X[0])) < EXACT


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_t5(device, side, explicit):
    buckets = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 25}
    sizes = {"d_model": HIDDEN, "d_kv": 8, "d_ff": 8, "num_heads": HEADS, "vocab_size": 8}
    stack = getattr(model_of("t5", num_layers=1, **sizes, **buckets), side)
    module = attention_in(stack)
    [x], [expected] = traced(stack, module, X)

    weights = module.relative_attention_bias.weight
    bias = RelativeBias(weights, max_distance=25, two_sided=side == "encoder")
    if explicit:
        bias = PairBias(module.compute_bias(TOKENS + 1, TOKENS + 1)[0])
    mask = Mask("all" if side == "encoder" else "causal")
    *inputs, output = linears(device, module.q, module.k, module.v, module.o)
    options = Options(HEADS, 8, score=Score(scale=1, bias=bias), mask=mask)
    layer = SelfAttention(options, Projections(inputs, output))
    ends = [TOKENS] if side == "encoder" else ENDS
    assert relative_error(in_chunks(layer, [on(device, x)], ends), expected) < EXACT


@pytest.mark.parametrize("form", ["packed", "lengths", "key_mask"])
def test_bert(device, form):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 8, "num_attention_heads": HEADS}
    model = model_of("bert", num_hidden_layers=1, vocab_size=8, **sizes)
    module, dense = attention_in(model), model.encoder.layer[0].attention.output.dense
    lengths, width = [9, 15, 1], 15
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    if form == "key_mask":
        real = real.flip(1)
    x, mixed = traced(model, module, X.view(3, width, -1), attention_mask=real)

    *inputs, output = linears(device, module.query, module.key, module.value, dense)
    layer = SelfAttention(Options(HEADS, SIZE, mask=Mask("all")), Projections(inputs, output))
    if form == "packed":
        actual = layer(AttentionBatch.uncached(lengths, device=device), on(device, x[real]))
    else:
        entries = lengths if form == "lengths" else [Sequence(width, key_mask=row) for row in real]
        batch = AttentionBatch.uncached(entries, device=device, padded_tokens=width)
        actual = layer(batch, on(device, x)).cpu()[real]
    assert relative_error(actual, dense(mixed)[real]) < EXACT


def cross_attend(layer, x, encoded, adapters=None):
    """The first token alone, and then the rest."""

    def runs(rows):
        return adapters and [(len(rows), adapters)]

    cache = cache_for(layer)
    layer.store(AttentionBatch.appending(cache, [len(encoded)]), encoded, adapters=runs(encoded))
    steps = [
        layer(AttentionBatch.reading(cache, [len(rows)]), rows, adapters=runs(rows))
        for rows in (x[:1], x[1:])
    ]
    return torch.cat(steps)


def mllama_cross_attention():
    config = transformers.MllamaTextConfig(
        hidden_size=HIDDEN, num_attention_heads=HEADS, num_key_value_heads=SHARED, rms_norm_eps=0.1
    )
    config._attn_implementation = "eager"
    module = randomized(MllamaTextCrossAttention(config, layer_idx=0))
    return module, Options(
        HEADS, SIZE, key_value_heads=SHARED, **norm(module.q_norm, module.k_norm)
    )


@pytest.mark.parametrize("fused", [False, True])
def test_bart_cross_attention(device, fused):
    sizes = {"d_model": HIDDEN, "decoder_attention_heads": HEADS, "encoder_attention_heads": HEADS}
    small = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "vocab_size": 8}
    model = model_of("bart", encoder_layers=1, decoder_layers=1, **sizes, **small)
    module = model.decoder.layers[0].encoder_attn
    encoded = torch.from_numpy(normal(1, 29, HIDDEN, seed=1))
    [x], [expected] = traced(model.decoder, module, X, encoder_hidden_states=encoded)

    projections = projections_of(module, device)
    if fused:
        parts = [(each.weight, each.bias) for each in (module.q_proj, module.k_proj, module.v_proj)]
        qkv = linear(device, *map(torch.cat, zip(*parts, strict=True)))
        projections = Projections([qkv], projections.output)
    layer = CrossAttention(Options(HEADS, SIZE), projections)
    output = cross_attend(layer, on(device, x), on(device, encoded[0]))
    assert relative_error(output, expected) < EXACT


def adapted(module, targets, dora):
    """A copy with peft's random adapters, and the parts that they are."""
    config = peft.LoraConfig(r=3, lora_alpha=1.5, use_dora=dora, target_modules=targets)
    module = peft.inject_adapter_in_model(config, copy.deepcopy(module)).requires_grad_(False)
    parts = {}
    for name, child in module.named_modules():
        if (target := name.split(".")[-1]) in targets:
            a, b = child.lora_A.default.weight, child.lora_B.default.weight.normal_()
            magnitudes = (
                child.lora_magnitude_vector["default"].weight.uniform_(1, 2) if dora else None
            )
            parts[target] = AdapterPart(a, b, scale=0.5, magnitudes=magnitudes)
    return module.eval(), parts


def adapters_for(projections, parts):
    layers = [*projections.inputs, projections.output]
    by_name = dict(zip(["q_proj", "k_proj", "v_proj", "o_proj"], layers, strict=True))
    return [Adapter(by_name[name], part) for name, part in parts.items()]


@pytest.mark.parametrize("adapter", [None, "lora", "dora"])
def test_mllama_cross_attention(device, adapter):
    module, options = mllama_cross_attention()
    projections, adapters = projections_of(module, device), None
    if adapter:
        module, parts = adapted(module, ["q_proj", "k_proj", "v_proj", "o_proj"], adapter == "dora")
        adapters = adapters_for(projections, parts)
    encoded = torch.from_numpy(normal(1, 29, HIDDEN, seed=1))
    [expected] = module(X, encoded)[0]
    layer = CrossAttention(options, projections)
    output = cross_attend(layer, on(device, X[0]), on(device, encoded[0]), adapters)
    assert relative_error(output, expected) < EXACT


def test_each_request_has_adapters_of_its_own(device):
    base = decoder_model("olmo")
    projections = projections_of(attention_in(base), device)
    layer = SelfAttention(
        Options(HEADS, SIZE, key_value_heads=SHARED, clip=1.5, **rope()), projections
    )
    requests = [
        adapted(base, ["q_proj", "k_proj", "v_proj", "o_proj"], dora=False),
        (base, {}),
        adapted(base, ["v_proj", "o_proj"], dora=True),
    ]
    traces = [traced(model, attention_in(model), X) for model, _ in requests]
    x, expected = (torch.cat(arrays) for arrays in zip(*traces, strict=True))

    batch = AttentionBatch.appending(cache_for(layer, sequences=3), [TOKENS] * 3)
    runs = [(TOKENS, adapters_for(projections, parts)) for _, parts in requests]
    assert relative_error(layer(batch, on(device, x), adapters=runs), expected) < EXACT
    assert relative_error(expected[0], expected[1]) > 0.1
