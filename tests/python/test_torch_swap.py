"""`narrowgauge.torch.quantize_`."""

import copy

import pytest
import torch
from torch import nn

import oracles
from narrowgauge import InvalidArgument
from narrowgauge.torch import Linear, quantize_
from oracles import relative_error
from torch_layers import on_each_device, randn

WIDTH = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def square(kind=nn.Linear):
    return kind(WIDTH, WIDTH)


def rounded(model, names, scheme="w4a16", **options):
    """A copy in floats, on the values of the named layers' codes."""
    model = copy.deepcopy(model)
    oracles.round_weights([model.get_submodule(name) for name in names], scheme, **options)
    return model


@on_each_device
@pytest.mark.parametrize("name", ["llama-biases", "gpt2"])
def test_a_decoder_gives_the_logits_of_its_rounded_weights(tiny, name, device):
    model, tokens = oracles.load(tiny(name)), oracles.random_tokens(20, 200)
    original = copy.deepcopy(model)
    swaps = quantize_(model.to(device), "w4a16", group_size=32)
    assert len(swaps.swapped) == len(oracles.block_projections(original)) + 1
    expected = oracles.logits(rounded(original, swaps.swapped, group_size=32), tokens)
    assert relative_error(oracles.logits(model, tokens), expected) < 1e-5


def test_a_shared_layer_stays_shared_and_a_tied_embedding_keeps_its_floats():
    layer, head, embedding = square(), square(), nn.Embedding(WIDTH, WIDTH)
    head.weight = embedding.weight
    table = embedding.weight.clone()
    model = nn.Sequential(embedding, layer, nn.Sequential(layer), head)
    assert quantize_(model, "w8a16").swapped == ["1", "2.0", "3"]
    assert isinstance(model[1], Linear)
    assert model[1] is model[2][0]
    assert torch.equal(model[0].weight, table)


def test_layers_that_do_more_than_multiply_are_kept_and_reported():
    class Renamed(nn.Linear):
        pass

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, patched = square(), square()
    hooked.register_forward_hook(lambda _layer, _inputs, y: y + 1)
    patched.forward = torch.relu
    normed = nn.utils.parametrizations.weight_norm(square())
    model = nn.Sequential(square(Renamed), square(Doubled), hooked, patched, normed)
    expected = rounded(model, ["0"])(randn(3, WIDTH))
    swaps = quantize_(model, "w4a16")
    assert swaps.swapped == ["0"]
    assert swaps.kept == {
        "1": "it has a forward of its own",
        "2": "it has hooks",
        "3": "it has a forward of its own",
        "4": "it holds more than a weight and a bias",
    }
    torch.testing.assert_close(model(randn(3, WIDTH)), expected)


def test_torchs_encoder_leaves_its_fused_path_for_the_swapped_layers():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    original, swaps = copy.deepcopy(model), quantize_(model, "w4a16")
    assert len(swaps.swapped) == 4
    assert list(swaps.kept) == [f"layers.{index}.self_attn.out_proj" for index in range(2)]
    x, padding = randn(2, 5, WIDTH), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = rounded(original, swaps.swapped)(x, src_key_padding_mask=padding)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        for each in (model, compiled):
            torch.testing.assert_close(each(x, src_key_padding_mask=padding), expected)


def test_a_parent_may_read_the_weights_outline_and_pass_it_to_linear():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = square(), nn.Linear(WIDTH, 8, bias=False)

        def forward(self, x):
            weight = self.first.weight
            x = x.to(weight.device, weight.dtype)[:, : weight.shape[1]]
            x = nn.functional.linear(x, weight, self.first.bias)
            return nn.functional.linear(x, weight=self.second.weight, bias=x[0, :8])

    model, x = Parent(), randn(3, 2 * WIDTH).double()
    expected = rounded(model, ["first", "second"])(x)
    quantize_(model, "w4a16")
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    with pytest.raises(InvalidArgument, match=r"no values for matmul.*skip="):
        torch.matmul(x, model.first.weight)
    with pytest.raises(AttributeError, match=r"no attribute 'T'.*skip="):
        _ = model.first.weight.T
    with pytest.raises(InvalidArgument, match="a bias built in"):
        nn.functional.linear(randn(3, WIDTH), model.first.weight)


def nested():
    return nn.ModuleDict({"body": nn.Sequential(square(), square()), "head": nn.Linear(WIDTH, 8)})


@pytest.mark.parametrize(
    ("skip", "swapped"),
    [
        ("head", ["body.0", "body.1"]),
        (["body"], ["head"]),
        (["*.1", "h*"], ["body.0"]),
        (lambda name, layer: layer.out_features < 10 or name == "body.0", ["body.1"]),
    ],
)
def test_skip(skip, swapped):
    model = nested()
    assert quantize_(model, "w8a16", skip=skip).swapped == swapped
    assert [name for name, each in model.named_modules() if isinstance(each, Linear)] == swapped


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda head: head.weight.data.fill_(torch.nan), {}, "head: .*finite"),
        (lambda head: head.double(), {}, "head: .*float64"),
        (lambda head: head.to("meta"), {}, "head: .*meta device"),
        (lambda _: None, {"skip": "haed"}, "'haed', which matches no module"),
        (lambda _: None, {"group_size": 33}, "33"),
    ],
)
def test_after_an_error_nothing_is_swapped(spoil, options, message):
    model = nested()
    spoil(model.head)
    before = list(model.modules())
    with pytest.raises(InvalidArgument, match=message):
        quantize_(model, "w4a16", **options)
    assert list(model.modules()) == before


def test_a_layer_cannot_replace_itself():
    with pytest.raises(InvalidArgument, match="Sequential"):
        quantize_(square(), "w4a16")
