"""The attention of diffusion models, against diffusers."""

import dataclasses

import numpy as np
import pytest
import torch
from diffusers.models import attention_processor as diffusers

from attending import DEVICES, Sequence, formula, linear, on
from modules import randomized
from narrowgauge import AttentionBatch, CacheLayer, InvalidArgument, JointAttention, KvCache
from narrowgauge.attention import InputNorm, JointOptions, JointStream, Mask, Options, QueryKeyNorm
from oracles import normal, relative_error

HEADS, SIZE, WIDTH, CONDITION_WIDTH = 3, 16, 64, 96
INNER = HEADS * SIZE
EXACT = 2e-5
SAMPLE = torch.from_numpy(normal(2, 70, WIDTH)) + 0.5
CONDITION = torch.from_numpy(normal(2, 13, CONDITION_WIDTH, seed=1))
JOINT = {"added_kv_proj_dim": CONDITION_WIDTH, "context_pre_only": False, "bias": True}

on_every_device = pytest.mark.parametrize("device", DEVICES)


def module_of(processor=diffusers.JointAttnProcessor2_0, **settings):
    sizes = {"heads": HEADS, "dim_head": SIZE, "eps": 0.05, **settings}
    return randomized(diffusers.Attention(WIDTH, processor=processor(), **sizes))


def stream_of(device, inputs, output=None, norms=(None, None), input_norm=None, role="both"):
    def product(part):
        return part and linear(device, part.weight, part.bias)

    query, key = norms
    head_norm = key and QueryKeyNorm(
        query.weight,
        key.weight,
        query_bias=query.bias,
        key_bias=key.bias,
        kind="layer" if isinstance(key, torch.nn.LayerNorm) else "rms",
        epsilon=key.eps,
    )
    before = input_norm and InputNorm(
        input_norm.weight,
        input_norm.bias,
        groups=getattr(input_norm, "num_groups", None),
        epsilon=input_norm.eps,
    )
    inputs = [product(part) for part in inputs]
    return JointStream(inputs, product(output), role=role, input_norm=before, norm=head_norm)


def sample_of(module, device, role="both"):
    inputs = [module.to_q, module.to_k, module.to_v][: 3 if role == "both" else 1]
    norms = (module.norm_q, module.norm_k)
    return stream_of(device, inputs, module.to_out[0], norms, module.group_norm, role)


def condition_of(module, device):
    inputs = [module.add_q_proj, module.add_k_proj, module.add_v_proj]
    return stream_of(device, inputs, module.to_add_out, (module.norm_added_q, module.norm_added_k))


def joint_layer(module, device, **options):
    options = JointOptions(module.heads, SIZE, **options)
    return JointAttention(options, sample_of(module, device), condition_of(module, device))


@on_every_device
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"qk_norm": "rms_norm"},
        {"qk_norm": "fp32_layer_norm", "added_proj_bias": False},
        {"qk_norm": "layer_norm", "out_bias": False},
        {"context_pre_only": True},
        {"out_dim": 80, "out_context_dim": 24},
    ],
)
def test_two_streams_match_diffusers(device, settings):
    module = module_of(**{**JOINT, **settings})
    layer = joint_layer(module, device)
    results = layer(on(device, SAMPLE), on(device, CONDITION))
    for result, expected in zip(results, module(SAMPLE, CONDITION), strict=True):
        assert relative_error(result, expected) < EXACT
    assert relative_error(layer(on(device, SAMPLE)), module(SAMPLE)) < EXACT


@on_every_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_err_no_more_than_twice_as_much_as_diffusers(device, dtype):
    module = module_of(**JOINT, qk_norm="rms_norm").to(dtype)
    inputs = [SAMPLE.to(dtype), CONDITION.to(dtype)]
    ours = joint_layer(module, device)(*(on(device, x, dtype) for x in inputs))
    theirs = module(*inputs)
    exact = module.float()(*(x.float() for x in inputs))
    for our, their, expected in zip(ours, theirs, exact, strict=True):
        assert relative_error(our, expected) < 2 * relative_error(their, expected)


@on_every_device
@pytest.mark.parametrize(("residual", "divisor"), [(True, 1), (True, 1.5), (False, 2)])
def test_a_group_norm_a_residual_and_a_divisor_match_diffusers(device, residual, divisor):
    module = module_of(
        diffusers.AttnProcessor2_0,
        norm_num_groups=8,
        residual_connection=residual,
        rescale_output_factor=divisor,
    )
    options = JointOptions(HEADS, SIZE, residual=residual, divisor=divisor)
    layer = JointAttention(options, sample_of(module, device))
    assert relative_error(layer(on(device, SAMPLE)), module(SAMPLE)) < EXACT


@on_every_device
@pytest.mark.parametrize("norm", [None, "layer_norm", "group_norm"])
def test_cross_attention_matches_diffusers(device, norm):
    module = module_of(
        diffusers.AttnProcessor,
        cross_attention_dim=CONDITION_WIDTH,
        cross_attention_norm=norm,
        scale_qk=False,
    )
    keys = [module.to_k, module.to_v]
    condition = stream_of(device, keys, input_norm=module.norm_cross, role="keys_and_values")
    sample = sample_of(module, device, "queries")
    layer = JointAttention(JointOptions(HEADS, SIZE, scale=1), sample, condition)
    result = layer(on(device, SAMPLE), on(device, CONDITION))
    assert relative_error(result, module(SAMPLE, CONDITION)) < EXACT


@on_every_device
@pytest.mark.parametrize("only_cross", [False, True])
def test_added_keys_match_diffusers(device, only_cross):
    module = module_of(
        diffusers.AttnAddedKVProcessor2_0,
        heads=WIDTH // SIZE,
        added_kv_proj_dim=CONDITION_WIDTH,
        norm_num_groups=4,
        only_cross_attention=only_cross,
    )
    layer = JointAttention(
        JointOptions(module.heads, SIZE, residual=True),
        sample_of(module, device, "queries" if only_cross else "both"),
        stream_of(device, [module.add_k_proj, module.add_v_proj], role="keys_and_values"),
    )
    expected = module(SAMPLE.transpose(1, 2), CONDITION).transpose(1, 2)
    assert relative_error(layer(on(device, SAMPLE), on(device, CONDITION)), expected) < EXACT


@on_every_device
def test_ragged_and_masked_sequences_give_what_each_does_alone(device):
    module = module_of(**JOINT)
    shown = np.arange(13) % 3 != 0
    samples = [SAMPLE[0], SAMPLE[1, :5], SAMPLE[1, 5:9]]
    conditions = [CONDITION[0], CONDITION[1, :0], CONDITION[1, :2]]
    results = joint_layer(module, device)(
        on(device, torch.cat(samples)),
        on(device, torch.cat(conditions)),
        batch=AttentionBatch.uncached([70, 5, 4], device=device),
        condition_batch=AttentionBatch.uncached(
            [Sequence(13, key_mask=shown, planned_length=500), 0, 2], device=device
        ),
    )

    alone = [
        module(samples[0][None], conditions[0][None, shown]),
        (module(samples[1][None]), torch.empty(1, 0, WIDTH)),
        module(samples[2][None], conditions[2][None]),
    ]
    expected = [torch.cat(stream, dim=1)[0] for stream in zip(*alone, strict=True)]
    assert relative_error(results[0], expected[0]) < EXACT
    assert relative_error(results[1][np.append(shown, [True, True])], expected[1]) < EXACT


@on_every_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [(70, 13), (20, 70), (70, 70), (20, 20)])
def test_shared_heads_without_output_projections_match_the_formula(device, causal, tokens):
    """The lengths give the streams every pair of page sizes."""
    inputs = [SAMPLE[0, : tokens[0]], SAMPLE[1, : tokens[1]]]
    weights = [normal(INNER + 2 * SIZE, x.shape[1], seed=3) / 5 for x in inputs]
    layer = JointAttention(
        JointOptions(HEADS, SIZE, key_value_heads=1, causal=causal),
        *(JointStream([linear(device, weight)]) for weight in weights),
    )
    results = layer(*(on(device, x[None]) for x in inputs))

    projected = np.concatenate([x.numpy() @ w.T for x, w in zip(inputs, weights, strict=True)])
    options = Options(HEADS, SIZE, key_value_heads=1, mask=Mask("causal" if causal else "all"))
    expected, _ = formula(options, *np.split(projected, [INNER, INNER + SIZE], axis=1))
    assert relative_error(torch.cat(results, dim=1)[0], expected) < EXACT


def of_shape(outputs, inputs):
    return linear("cpu", normal(outputs, inputs))


BOTH = JointStream([of_shape(3 * INNER, WIDTH)], of_shape(WIDTH, INNER))
QUERIES = JointStream([of_shape(INNER, WIDTH)], role="queries")
KEYS = JointStream([of_shape(2 * INNER, WIDTH)], role="keys_and_values")


@pytest.mark.parametrize(
    ("options", "streams", "message"),
    [
        ({}, [JointStream([])], "needs an input projection"),
        ({}, [KEYS], "the sample must have queries"),
        ({}, [QUERIES], "the sample must have keys"),
        ({"causal": True}, [QUERIES, KEYS], "the sample must have keys"),
        ({"key_value_heads": 1}, [BOTH], "48 features of queries, 16 of keys"),
        ({"residual": True}, [QUERIES, KEYS], "needs an output projection"),
        ({"divisor": 0}, [BOTH], "divisor"),
        ({}, [BOTH, dataclasses.replace(KEYS, output=BOTH.output)], "no output projection"),
        ({}, [dataclasses.replace(BOTH, output=of_shape(8, 8))], "must take 48 features"),
        ({}, [dataclasses.replace(BOTH, input_norm=InputNorm(groups=5))], "groups must divide"),
    ],
)
def test_streams_that_do_not_fit_are_refused(options, streams, message):
    with pytest.raises(InvalidArgument, match=message):
        JointAttention(JointOptions(HEADS, SIZE, **options), *streams)


def test_a_call_that_does_not_fit_is_refused():
    def refused(message, streams, *inputs, **batches):
        with pytest.raises(InvalidArgument, match=message):
            JointAttention(JointOptions(HEADS, SIZE), *streams)(*inputs, **batches)

    refused("no weights for a condition", [BOTH], SAMPLE, SAMPLE)
    refused("needs a condition", [QUERIES, KEYS], SAMPLE)
    refused("2 sequences needs one of the condition, got 1", [BOTH, BOTH], SAMPLE, SAMPLE[:1])
    refused(r"the condition's x must be \[\.\.\., 64\]", [BOTH, BOTH], SAMPLE, CONDITION)
    refused("must be float32 like the other", [BOTH, BOTH], SAMPLE, SAMPLE.half())
    refused("without its batch", [BOTH], SAMPLE[0])

    cache = KvCache([CacheLayer(HEADS, SIZE)], 128)
    refused("must be uncached", [BOTH], SAMPLE[0], batch=AttentionBatch.appending(cache, [70]))
    refused("packed rows", [BOTH], SAMPLE, batch=AttentionBatch.uncached([9, 70], padded_tokens=70))
    tree = AttentionBatch.uncached([Sequence(2, parents=[-1, -1])])
    refused("no other mask", [BOTH], SAMPLE[0, :2], batch=tree)
