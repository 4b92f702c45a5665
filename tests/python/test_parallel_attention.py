"""Split layers of attention against the whole ones, which other modules compare with oracles.

The functions that take a `group` run on every rank, and each builds both layers from one seed.
"""

import dataclasses
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch.distributed

from attention_trials import (
    HEADS,
    SIZE,
    WIDTH,
    Sequence,
    Trial,
    assert_close,
    self_attention,
    widths_of,
)
from narrowgauge import (
    Adapter,
    AdapterPart,
    Attention,
    AttentionBatch,
    CrossAttention,
    JointAttention,
    LatentAttention,
    SelfAttention,
    weights,
)
from narrowgauge.attention import (
    AlibiBias,
    BlockSparsity,
    Compression,
    InnerNorm,
    InputNorm,
    JointOptions,
    JointStream,
    LatentWeights,
    Limits,
    Mask,
    Options,
    PairBias,
    QueryKeyNorm,
    RelativeBias,
    Rope,
    Score,
)
from ranks import alone_on_nccl

KINDS = ("tensor", "context")
CPU_SPLITS = [*[(kind, count, "cpu") for kind in KINDS for count in (2, 4)], ("both", 4, "cpu")]
# Two ranks share the card on Gloo, and one has it on NCCL.
GPU_SPLITS = [
    pytest.param((kind, count, "cuda"), marks=pytest.mark.gpu)
    for kind in KINDS
    for count in (2, "nccl")
]


def as_trial(group, function, kind, device, on_nccl, *arguments):
    function(Trial(alone_on_nccl() if on_nccl else group, kind, device), *arguments)


def name_of(split):
    return "-".join(map(str, split))


@pytest.fixture(params=[*CPU_SPLITS, *GPU_SPLITS], ids=name_of)
def on_ranks(request, ranks):
    kind, count, device = request.param
    on_nccl = count == "nccl"

    def run(function, *arguments):
        ranks.run(1 if on_nccl else count, as_trial, function, kind, device, on_nccl, *arguments)

    return run


def norm(trial, span, kind, key_heads):
    shapes = [[SIZE]] * 2 if span == "head" else [[HEADS, SIZE], [key_heads, SIZE]]
    query_weight, key_weight, query_bias, key_bias = (trial.normal(*shape) for shape in shapes * 2)
    return QueryKeyNorm(
        query_weight, key_weight, query_bias=query_bias, key_bias=key_bias, kind=kind, span=span
    )


def decoder_options(trial, name):
    sinks, slopes = trial.normal(HEADS), abs(trial.normal(HEADS)) / 8
    sparsity = BlockSparsity(block_tokens=16, local_blocks=1, stride=3, head_step=1)
    shifting = Mask(window=40, sink_tokens=4, shifts_positions=True, sparsity=sparsity)
    options = {
        "rope": {"rope": Rope(SIZE), "clip": 2.5, "norm": norm(trial, "head", "rms", HEADS)},
        "one_key_head": {"key_value_heads": 1, "value_size": 8, "mask": Mask(window=24)},
        "alibi": {"key_value_heads": 2, "score": Score(bias=AlibiBias(slopes), sinks=sinks)},
        "relative": {"score": Score(bias=RelativeBias(trial.normal(32, HEADS), two_sided=False))},
        "pairs": {"score": Score(bias=PairBias(trial.normal(HEADS, 96, 96)), logn_length=8)},
        "distinct_norms": {"key_value_heads": 2, "norm": norm(trial, "distinct_heads", "layer", 2)},
        "spanning_rms": {"rope": Rope(SIZE), "norm": norm(trial, "all_heads", "rms", HEADS)},
        "spanning_layer": {"key_value_heads": 2, "norm": norm(trial, "all_heads", "layer", 2)},
        "sparse": {
            "mask": Mask(sparsity=sparsity),
            "score": Score(bias=AlibiBias(slopes), sinks=sinks),
        },
        "sparse_shifting": {"key_value_heads": 2, "rope": Rope(SIZE), "mask": shifting},
    }
    return Options(HEADS, SIZE, **options[name])


DECODERS = [
    *["rope", "one_key_head", "alibi", "relative", "pairs", "distinct_norms"],
    *["spanning_rms", "spanning_layer", "sparse", "sparse_shifting"],
]


def decode(trial, name):
    trial.compare_steps(self_attention(trial, decoder_options(trial, name)))


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_match_one_process(on_ranks, name):
    on_ranks(decode, name)


def decode_quantized(trial, scheme, size):
    options = Options(HEADS, size, key_value_heads=2, rope=Rope(size))
    trial.compare_steps(self_attention(trial, options, scheme))


def test_a_group_of_weights_may_span_ranks(on_ranks):
    on_ranks(decode_quantized, "w4a16", SIZE)


# On a GPU, attention's last bits depend on the number of heads, and with them some of these codes.
@pytest.mark.parametrize("on_ranks", CPU_SPLITS, ids=name_of, indirect=True)
@pytest.mark.parametrize("scheme", ["w8a8-int8", "w8a8-fp8-block", "mxfp4", "nvfp4"])
def test_quantized_activations_get_the_codes_of_one_process(on_ranks, scheme):
    on_ranks(decode_quantized, scheme, 64)


def decode_in_16_bits(trial):
    layers = self_attention(trial, Options(HEADS, SIZE, key_value_heads=2, rope=Rope(SIZE)))
    trial.compare_steps(layers, ml_dtypes.bfloat16)
    groups = filter(None, (trial.parallel.tensor, trial.parallel.context))
    ranks = np.prod([group.ranks for group in groups])
    assert layers[1].cache_layer.key_value_heads == max(1, 2 // ranks)


def test_a_rank_caches_only_its_heads_in_16_bits(on_ranks):
    on_ranks(decode_in_16_bits)


def decode_with_inner_norm(trial, kind):
    inner = InnerNorm(trial.normal(HEADS * SIZE), trial.normal(HEADS * SIZE), kind=kind)
    trial.compare_steps(self_attention(trial, Options(HEADS, SIZE), inner_norm=inner))


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_an_inner_norm_spans_all_ranks(on_ranks, kind):
    on_ranks(decode_with_inner_norm, kind)


def decode_padded_and_trees(trial):
    layers = self_attention(trial, Options(HEADS, SIZE, key_value_heads=4, rope=Rope(SIZE)))
    caches = trial.caches(layers)
    trial.compare(layers, trial.batches([11, 2, 7], caches, padded_tokens=11))
    trial.compare(layers, trial.batches([Sequence(5, parents=[-1, 0, 0, 1, 2]), 2], caches))


def test_padded_rows_and_trees_match_one_process(on_ranks):
    on_ranks(decode_padded_and_trees)


def decode_with_an_adapter(group):
    trial, options = Trial(group, "context", "cpu"), Options(HEADS, SIZE)
    projections = trial.projections(options, widths_of(options))[0]
    whole, split = (SelfAttention(each, projections) for each in trial.both(options))
    part = AdapterPart(trial.normal(4, WIDTH) / 8, trial.normal(HEADS * SIZE, 4))
    adapter = Adapter(projections.inputs[0], part)
    batches, x = trial.batches([5, 4]), trial.normal(9, WIDTH)
    rows = batches[1].own_rows
    adapted = len(range(5)[rows])
    own_runs = [(adapted, adapter), (batches[1].rows - adapted, None)]
    expected = whole(batches[0], x, adapters=[(5, adapter), (4, None)])
    assert_close(split(batches[1], x[rows], adapters=own_runs), expected, rows)


def test_adapters_cover_a_context_ranks_own_rows(ranks):
    ranks.run(4, decode_with_an_adapter)


def decode_with_vision(group):
    trial, options = Trial(group, "tensor", "cpu"), Options(HEADS, SIZE)
    language, vision = (trial.projections(options, widths_of(options)) for _ in range(2))
    layers = [
        SelfAttention(each, language[index], vision=vision[index])
        for index, each in enumerate(trial.both(options))
    ]
    trial.compare(layers, trial.batches([Sequence(6, vision=[0, 1, 1, 1, 0, 0]), 2]))


def test_tensor_ranks_take_vision_tokens(ranks):
    ranks.run(2, decode_with_vision)


def decode_uneven_heads(group):
    trial = Trial(group, "context", "cpu")
    score = Score(sinks=trial.normal(9))
    trial.compare_steps(self_attention(trial, Options(9, SIZE, key_value_heads=3, score=score)))


@pytest.mark.parametrize("count", [2, 4])
def test_context_ranks_may_have_unlike_numbers_of_heads(ranks, count):
    ranks.run(count, decode_uneven_heads)


def encoder_options(trial, name):
    relative = RelativeBias(trial.normal(16, HEADS), max_distance=12)
    options = {
        "plain": {"key_value_heads": 2, "norm": norm(trial, "all_heads", "rms", 2)},
        "rope": {"rope": Rope(SIZE), "score": Score(sinks=trial.normal(HEADS))},
        "relative": {"score": Score(bias=relative, sinks=trial.normal(HEADS))},
        "alibi": {"score": Score(bias=AlibiBias(abs(trial.normal(HEADS)) / 8), logn_length=8)},
    }
    return Options(HEADS, SIZE, mask=Mask("all"), **options[name])


def encode(trial, name):
    layers = self_attention(trial, encoder_options(trial, name))
    flags = trial.random.random((45, 45)) < 0.7
    masked = [Sequence(45, key_mask=flags[0]), Sequence(6, key_mask=flags[1, :6])]
    for sequences in ([83], [30, 0, 41, 3], [2], masked, [5, Sequence(45, mask=flags)]):
        trial.compare(layers, trial.batches(sequences))
    trial.compare(layers, trial.batches([25, 3, 19], padded_tokens=25))
    trial.compare_steps(layers)


@pytest.mark.parametrize("name", ["plain", "rope", "relative", "alibi"])
def test_encoders_match_one_process(on_ranks, name):
    on_ranks(encode, name)


def encode_in_16_bits(trial):
    score = Score(bias=RelativeBias(trial.normal(32, 4)))
    layers = self_attention(trial, Options(4, 64, mask=Mask("all"), score=score))
    for lengths in ([700], [150, 1, 260], [3]):
        trial.compare(layers, trial.batches(lengths), np.float16)


def test_long_encoders_match_in_16_bits(on_ranks):
    on_ranks(encode_in_16_bits)


def encode_with_one_head(group):
    trial = Trial(group, "context", "cpu")
    score = Score(bias=RelativeBias(trial.normal(32, 1)))
    layers = self_attention(trial, Options(1, SIZE, mask=Mask("all"), score=score))
    trial.compare(layers, trial.batches([301]))


def test_gathering_keys_needs_no_split_of_the_heads(ranks):
    ranks.run(4, encode_with_one_head)


def attend_with_log_sums(trial, extent):
    score = Score(bias=RelativeBias(trial.normal(32, HEADS)), sinks=trial.normal(HEADS))
    options = Options(HEADS, SIZE, key_value_heads=2, score=score, mask=Mask(extent))
    whole, split = (Attention(each, device=trial.device) for each in trial.both(options))
    for padded_tokens in (None, 30):
        batches = trial.batches([29, 8], padded_tokens=padded_tokens)
        arrays = [trial.normal(batches[0].rows, heads, SIZE) for heads in (HEADS, 2, 2)]
        rows = batches[1].own_rows
        own = [trial.own_heads(array[rows], array.shape[1]) for array in arrays]
        results = split(batches[1], *own, log_sums=True), whole(batches[0], *arrays, log_sums=True)
        for result, expected in zip(*results, strict=True):
            assert_close(result, trial.own_heads(expected, HEADS), rows)


@pytest.mark.parametrize("extent", ["causal", "all"])
def test_projected_heads_and_their_log_sums_match_one_process(on_ranks, extent):
    on_ranks(attend_with_log_sums, extent)


def attend_across(trial):
    options = Options(HEADS, SIZE, key_value_heads=2, norm=norm(trial, "all_heads", "rms", 2))
    projections = trial.projections(options, [HEADS * SIZE, 4 * SIZE])
    layers = list(map(CrossAttention, trial.both(options), projections))
    caches = trial.caches(layers)
    encoded = trial.normal(37 + 6, WIDTH)
    for layer, batch in zip(layers, trial.batches([37, 6], caches), strict=True):
        layer.store(batch, encoded[batch.own_rows])
    for lengths in ([4, 9], [1, 0]):
        trial.compare(layers, trial.batches(lengths, caches, AttentionBatch.reading))


def test_cross_attention_matches_one_process(on_ranks):
    on_ranks(attend_across)


def attend_to_latents(trial):
    rank, own, shared, value = 32, 16, 8, 16
    query = trial.weight(HEADS * (own + shared), 48, "w8a16")
    up = trial.weight(HEADS * (own + value), rank, "w8a16")
    output = trial.weight(WIDTH, HEADS * value, "w8a16")
    whole = LatentWeights(
        query_compression=Compression(trial.linear(trial.weight(48, WIDTH)), trial.normal(48)),
        query=trial.linear(query),
        key_value_compression=Compression(
            trial.linear(trial.weight(rank + shared, WIDTH)), trial.normal(rank)
        ),
        key_value_up=up,
        output=trial.linear(output),
    )
    group = trial.parallel.tensor
    place = (group.rank, group.ranks) if group else (0, 1)
    shard = dataclasses.replace(
        whole,
        query=trial.linear(weights.column_parallel_shard(query, *place)),
        key_value_up=weights.column_parallel_shard(up, *place),
        output=trial.linear(weights.row_parallel_shard(output, *place), input_ranks=group),
    )
    options = {"rope": Rope(shared), "score": Score(sinks=trial.normal(HEADS)), "dtype": "float32"}
    layers = [
        LatentAttention(HEADS, whole, **options),
        LatentAttention(HEADS, shard, parallel=trial.parallel, **options),
    ]
    trial.compare_steps(layers)
    trial.compare(layers, trial.batches([10, 3], padded_tokens=10))


def test_latent_attention_matches_one_process(on_ranks):
    on_ranks(attend_to_latents)


def joint_streams(trial, options, span):
    """The whole layer's and this rank's."""
    norms = {
        "norm": norm(trial, span, "rms", options.key_value_heads),
        "input_norm": InputNorm(trial.normal(WIDTH), trial.normal(WIDTH)),
    }
    projections = trial.projections(options, widths_of(options))
    return [JointStream(each.inputs, each.output, **norms) for each in projections]


def attend_jointly(trial, causal, role):
    options = JointOptions(HEADS, SIZE, key_value_heads=2, causal=causal, residual=True, divisor=3)
    samples, conditions = (joint_streams(trial, options, span) for span in ("all_heads", "head"))
    if role == "keys_and_values":
        conditions = [JointStream(each.inputs[1:], role=role) for each in conditions]
    elif role == "unprojected":
        conditions = [JointStream(each.inputs) for each in conditions]
    whole, split = map(JointAttention, trial.both(options), samples, conditions)

    hidden = Sequence(7, key_mask=[1, 0, 1, 1, 0, 1, 1])
    for lengths, condition_lengths in (([64], [1]), ([33, 20], [hidden, 4])):
        batches, others = trial.batches(lengths), trial.batches(condition_lengths)
        x, condition = trial.normal(batches[0].rows, WIDTH), trial.normal(others[0].rows, WIDTH)
        rows, other_rows = batches[1].own_rows, others[1].own_rows
        expected = whole(x, condition, batch=batches[0], condition_batch=others[0])
        result = split(x[rows], condition[other_rows], batch=batches[1], condition_batch=others[1])
        if role == "keys_and_values":
            assert_close(result, expected, rows)
            continue
        assert_close(result[0], expected[0], rows)
        of_condition = expected[1]
        if role == "unprojected":
            by_head = of_condition.reshape(len(condition), HEADS, SIZE)
            of_condition = trial.own_heads(by_head, HEADS).reshape(len(condition), -1)
        assert_close(result[1], of_condition, other_rows)


@pytest.mark.parametrize(
    ("causal", "role"),
    [(False, "both"), (True, "both"), (False, "keys_and_values"), (False, "unprojected")],
)
def test_joint_attention_matches_one_process(on_ranks, causal, role):
    on_ranks(attend_jointly, causal, role)


def attend_in_a_stream(trial, extent):
    """With torch's tensors and, on a GPU, in a stream that is busy before the input is written."""
    whole, split = self_attention(trial, Options(HEADS, SIZE, mask=Mask(extent)))
    stream = torch.cuda.Stream() if trial.device == "cuda" else None
    for lengths in ([40, 9], [1]):
        with torch.cuda.stream(stream):
            batches = trial.batches(lengths)
            rows = batches[1].own_rows
            source = torch.from_numpy(trial.normal(sum(lengths), WIDTH)).to(trial.device)
            split(batches[1], torch.zeros_like(source[rows]))
            if stream is not None:
                torch.cuda._sleep(100_000_000)
            y = split(batches[1], source[rows].clone())
            assert_close(y.cpu().numpy(), whole(batches[0], source).cpu().numpy(), rows)


@pytest.mark.parametrize("extent", ["causal", "all"])
def test_exchanges_are_ordered_in_the_current_stream(on_ranks, extent):
    on_ranks(attend_in_a_stream, extent)


def replay(trial, extent):
    options = dataclasses.replace(encoder_options(trial, "relative"), mask=Mask(extent))
    whole, split = self_attention(trial, options)
    x = torch.zeros(49, WIDTH, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        batches = trial.batches([40, 9])
        split.prepare(Limits(49, "float32", sequences=2))
        # NCCL sets itself up in its first exchange.
        split(batches[1], x)
    with torch.cuda.graph(graph, stream=stream):
        y = split(batches[1], x)
    x.normal_()
    graph.replay()
    assert_close(y.cpu().numpy(), whole(batches[0], x).cpu().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extent", ["causal", "all"])
def test_a_call_on_nccl_can_be_captured(ranks, kind, extent):
    ranks.run(1, as_trial, replay, kind, "cuda", True, extent)


def run_example(group):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/parallel_attention.py"))["main"](group)


def test_the_example_runs(ranks):
    ranks.run(2, run_example)
