"""Comparing ranks with one process. The ranks import this, so it leaves transformers out."""

from types import SimpleNamespace
from unittest import mock

import numpy as np

import narrowgauge
from narrowgauge import _core, _launch
from narrowgauge.distributed import Parallel
from ranks import alone_on_nccl, grid

# Only the order of float32 sums differs. Quantizing by a rank's own scale is off by 0.3% or more.
REORDERED = 1e-5

# Shorter than a group of ranks, no multiple of one, and past the windows of the tiny models.
TEXTS = [np.random.default_rng(count).integers(0, 211, count).tolist() for count in (1, 3, 41)]
SHORT_TEXTS = np.random.default_rng(0).integers(0, 211, (7, 5)).tolist()


def error(actual, expected):
    """Of the worst row, relative to its length."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def assert_all_match(results, tolerance=REORDERED):
    """Each rank's is a dict of pairs: what it got, and what one process gets."""
    for name, (first, expected) in results[0].items():
        assert error(first, expected) < tolerance, name
        for result in results[1:]:
            np.testing.assert_array_equal(result[name][0], first, err_msg=name)


def layout(group, kind):
    """Kinds that are joined by "+" have the same group, and by "/" the two axes of a grid."""
    if "/" in kind:
        return Parallel(**dict(zip(kind.split("/"), grid(), strict=True)))
    return Parallel(**dict.fromkeys(kind.split("+"), group))


def on_nccl(_group, function, *arguments):
    return function(alone_on_nccl(), *arguments)


def split_and_whole(group, kind, folder, options):
    options = {"device": "cpu", **options}
    split = narrowgauge.load(folder, parallel=layout(group, kind), **options)
    return split, narrowgauge.load(folder, **options)


def compare_models(group, kind, folders, **options):
    results = {}
    for name, folder in folders.items():
        models = split_and_whole(group, kind, folder, options)
        for text in TEXTS:
            results[f"{name}, {len(text)} tokens"] = [model.logits(text) for model in models]
        results[f"{name}, states"] = [model.hidden_states(TEXTS[-1]) for model in models]
        split, whole = (model.generate_batch(TEXTS, max_tokens=3) for model in models)
        assert split == whole, name
    return results


def short_text_errors(group, kind, cases):
    """Each case is a folder and options, and gets an error for each of the short texts."""
    errors = {}
    for name, (folder, options) in cases.items():
        split, whole = split_and_whole(group, kind, folder, options)
        errors[name] = [error(split.logits(text), whole.logits(text)) for text in SHORT_TEXTS]
    return errors


def searches(group, kind, folder):
    models = split, whole = split_and_whole(group, kind, folder, {})
    long_text = np.resize(TEXTS[-1], 700)
    draft = narrowgauge.load(folder, device="cpu", scheme="w4a16", parallel=layout(group, kind))
    unseeded = split.stream(TEXTS[1], temperature=1, max_tokens=8)
    sample = list(unseeded)
    assert sample == whole.generate(TEXTS[1], temperature=1, max_tokens=8, seed=unseeded.seed)
    for options in ({"beams": 3}, {"draft": draft}):
        tokens, expected = (model.generate(long_text, max_tokens=8, **options) for model in models)
        assert tokens == expected, options
    return sample


def load_split(group, kind, folder, **options):
    narrowgauge.load(folder, device="cpu", parallel=layout(group, kind), **options)


def refusal(group, kind, folder, **options):
    """Unlike an error that reaches the pool, this keeps the processes."""
    try:
        load_split(group, kind, folder, **options)
    except narrowgauge.InvalidArgument as refused:
        return str(refused)
    return None


def by_numbers(_group, folder, **numbers):
    model = narrowgauge.load(folder, device="cpu", **numbers)
    whole = narrowgauge.load(folder, device="cpu")
    sizes = [each._model.description.weight_bytes for each in (model, whole)]
    return {"logits": (model.logits(TEXTS[-1]), whole.logits(TEXTS[-1]))}, sizes[0] / sizes[1]


def backend_for_cards(group, cards):
    """Each rank sees only its own card, and so calls it the first."""
    own = SimpleNamespace(uuid=cards[group.rank])
    with mock.patch("torch.cuda.get_device_properties", return_value=own):
        return _launch._backend(_core.Device.named("cuda:0"))
