"""`torch.ops.narrowgauge.attention` against the formula, in float64."""

import itertools
import math

import pytest
import torch

from narrowgauge import Error, InvalidArgument
from narrowgauge.torch import _attention, _attention_bias, _attention_pages
from oracles import relative_error
from torch_layers import on_each_device, randn

attention = torch.ops.narrowgauge.attention

BATCH, HEADS = 3, 4
TOLERANCES = {torch.float32: 2**-18, torch.float16: 2**-9, torch.bfloat16: 2**-6}
LENGTHS = [(1, 1), (1, 37), (1, 48), (5, 64), (37, 37), (19, 70), (70, 19), (300, 3)]


def formula(query, key, value, mask=None, sinks=None, *, is_causal=False, **options):
    query = query.double()
    group = query.shape[1] // key.shape[1]
    key, value = (each.double().repeat_interleave(group, 1) for each in (key, value))
    scores = query @ key.mT * options.get("scale", query.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        rows, keys = (torch.arange(count, device=query.device) for count in scores.shape[2:])
        distances = rows[:, None] - keys
        is_seen = (distances >= 0) & (distances < options.get("window", math.inf))
        scores = scores.where(is_seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1).nan_to_num()[..., : key.shape[2]] @ value


def operands(rows, keys, device="cpu", dtype=torch.float32, *, sizes=(32, 32), key_heads=2):
    """The query is transposed, as a projection leaves it, and the others lie as in a cache."""
    where = {"device": device, "dtype": dtype}
    return (
        randn(BATCH, rows, HEADS, sizes[0], seed=1, **where).transpose(1, 2),
        randn(BATCH, key_heads, keys, sizes[0], seed=2, **where),
        randn(BATCH, key_heads, keys, sizes[1], seed=3, **where),
    )


def masks(rows, keys, device):
    noise = randn(BATCH, HEADS, rows, keys, device=device, seed=4)
    some = noise > -0.5
    some[0, :, 0] = False
    but_first = torch.arange(keys, device=device) > 0
    return {
        "none": None,
        "padding": some[:, :1, :1],
        "expanded padding": some[:, :1, :1].expand(noise.shape),
        "pairs": some[:, :1],
        "pairs for all": some[1, 0].T.contiguous().T,
        "queries": some[:, :1, :, :1],
        "heads": some,
        "bias": noise,
        "shared bias": noise[:1].half(),
        "infinite bias": noise.where(some, -math.inf),
        "lowest bias": noise.masked_fill(~some & but_first, torch.finfo(torch.float32).min),
    }


def assert_matches(*arguments, **options):
    actual, expected = attention(*arguments, **options), formula(*arguments, **options)
    assert actual.dtype == arguments[0].dtype
    assert actual.transpose(1, 2).is_contiguous()
    assert torch.equal(actual.any(-1), expected.any(-1))
    if expected.any():
        assert relative_error(actual, expected) < TOLERANCES[actual.dtype]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", masks(1, 1, "cpu"))
def test_each_mask_at_each_length(mask, dtype, device):
    for (rows, keys), is_causal in itertools.product(LENGTHS, [False, True]):
        given = masks(rows, keys, device)[mask]
        assert_matches(*operands(rows, keys, device, dtype), given, is_causal=is_causal)


@on_each_device
@pytest.mark.parametrize("mask", ["none", "pairs", "infinite bias"])
def test_scale_softcap_sinks_and_windows(mask, device):
    sinks = randn(HEADS, device=device, dtype=torch.bfloat16)
    for rows, keys in LENGTHS:
        given = (*operands(rows, keys, device, torch.float16), masks(rows, keys, device)[mask])
        assert_matches(*given, sinks, scale=0.3, softcap=2.0)
        for window in (1, 20, 2**40):
            assert_matches(*given, is_causal=True, window=window)


@on_each_device
@pytest.mark.parametrize(
    ("sizes", "key_heads"), [((7, 7), 1), ((48, 32), 4), ((5, 9), 2), ((40, 72), 2)]
)
def test_any_head_sizes_and_groups(sizes, key_heads, device):
    for (rows, keys), mask in itertools.product(LENGTHS, ["padding", "bias"]):
        given = operands(rows, keys, device, torch.bfloat16, sizes=sizes, key_heads=key_heads)
        assert_matches(*given, masks(rows, keys, device)[mask])


@on_each_device
def test_any_strides(device):
    for rows in (1, 16):
        wide = randn(BATCH, 16, HEADS, 65, device=device).transpose(1, 2)
        assert_matches(wide[:, :, :rows, 1::2], wide[:, :2, :, 1:33], wide[:, 2:, :, 33:])
        repeated = wide[:1, :1, :1, :32].expand(BATCH, HEADS, rows, 32)
        assert_matches(repeated, wide[..., :32].contiguous(), wide[..., 32:64].contiguous())


def test_it_means_what_scaled_dot_product_attention_means():
    theirs = torch.nn.functional.scaled_dot_product_attention
    for rows, keys in LENGTHS:
        given = operands(rows, keys)
        for options in (
            {"is_causal": True},
            {"attn_mask": masks(rows, keys, "cpu")["pairs"]},
            {"attn_mask": masks(rows, keys, "cpu")["infinite bias"], "scale": 0.25},
        ):
            expected = theirs(*given, **options, enable_gqa=True)
            torch.testing.assert_close(attention(*given, **options), expected)


@pytest.mark.parametrize("numbers", [1, 15_000, 45_000])
def test_a_large_bias_is_taken_in_pieces(numbers, monkeypatch):
    monkeypatch.setattr(_attention_bias, "_TABLE_NUMBERS", numbers)
    for rows, keys in [(1, 70), (3, 70), (70, 70), (300, 70)]:
        assert_matches(*operands(rows, keys), masks(rows, keys, "cpu")["bias"], randn(HEADS))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("keys", "key_heads", "mask"),
    [(48, 2, "pairs"), (64, 2, "pairs"), (8, 2, "none"), (44, 4, "none"), (1000, 2, "none")],
)
def test_one_query_reads_a_cache_where_it_lies(keys, key_heads, mask, dtype, device, monkeypatch):
    monkeypatch.delattr(_attention_pages, "_copy_to_pages")
    given = operands(1, keys, device, dtype, key_heads=key_heads)
    assert_matches(*given, masks(1, keys, device)[mask], softcap=4.0)


@on_each_device
def test_heads_that_share_a_page_keep_their_nans_to_themselves(device):
    query, key, value = operands(1, 44, device, torch.bfloat16, key_heads=HEADS)
    expected = attention(query, key, value)
    key[:, 1::2] = value[:, 1::2] = math.nan
    assert torch.equal(attention(query, key, value)[:, ::2], expected[:, ::2])


@on_each_device
def test_a_growing_cache_gives_the_right_result_at_each_length(device):
    for keys in range(1, 35):
        for key_heads in (1, HEADS):
            assert_matches(*operands(1, keys, device, torch.float16, key_heads=key_heads))


@on_each_device
def test_a_mask_may_begin_anywhere_in_its_memory(device):
    flags = randn(BATCH * 32 + 8, device=device) > 0
    for first in (0, 3, 8):
        mask = flags[first : first + BATCH * 32].view(BATCH, 1, 1, 32)
        assert_matches(*operands(1, 32, device), mask)


def test_a_later_layer_of_a_step_runs_no_operation_of_torch():
    given = operands(1, 44, key_heads=HEADS)
    expected = attention(*given)
    with torch.autograd.profiler.profile() as profile:
        actual = _attention.attention(*given)
    assert [event.name for event in profile.function_events] == []
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("index", range(5))
def test_a_direct_call_loses_no_gradient_silently(index):
    given = [*operands(5, 7), randn(5, 7), randn(HEADS)]
    given[index].requires_grad_()
    with pytest.raises(Error, match="no backward pass"):
        _attention.attention(*given).sum().backward()


@pytest.mark.gpu
def test_a_graph_holds_its_own_tables():
    given = operands(1, 44, "cuda", torch.bfloat16, key_heads=HEADS)
    expected, graph = attention(*given), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attention(*given)
    assert torch.equal(attention(*given), expected)
    for keys in range(1, 20):
        attention(*operands(1, keys, "cuda", torch.bfloat16, key_heads=HEADS))
    graph.replay()
    assert torch.equal(output, expected)


def test_no_queries_and_no_keys():
    assert attention(*operands(0, 5)).shape == (BATCH, HEADS, 0, 32)
    assert torch.equal(attention(*operands(2, 0)), torch.zeros(BATCH, HEADS, 2, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: attention(q[0], k[0], v[0]), r"\[batch, heads, tokens, size\]"),
        (lambda q, k, v: attention(q, k.half(), v), "one type"),
        (lambda q, k, v: attention(q[:, :3], k, v), r"divide.*\[3, 3, 5, 32\]"),
        (lambda q, k, v: attention(q, k[:1], v[:1]), "agree in batch"),
        (lambda q, k, v: attention(q, k, v[:, :, :3]), "all but size"),
        (lambda q, k, v: attention(q, k, v.repeat(1, 1, 1, 9)), "1 to 256"),
        (lambda q, k, v: attention(q, k, v, torch.ones(5, 6)), r"broadcast to \[3, 4, 5, 7\]"),
        (lambda q, k, v: attention(q, k, v, torch.ones(5, 7).long()), "but is torch.int64"),
        (lambda q, k, v: attention(q, k, v, sinks=torch.ones(2)), r"sinks must be \[4\]"),
        (lambda q, k, v: attention(q, k, v, scale=0.0), "scale must be positive"),
        (lambda q, k, v: attention(q, k, v, softcap=math.nan), "softcap must be positive"),
        (lambda q, k, v: attention(q, k, v, window=4), "needs is_causal"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call(*operands(5, 7))
