"""Real models of each kind, against plain transformers and diffusers on the same values."""

import copy

import numpy as np
import pytest
import torch
import transformers
from diffusers.models.attention import JointTransformerBlock

import checkpoints
import narrowgauge.torch
import oracles
from adapting import (
    DEVICES,
    assert_close,
    layers_of,
    load,
    load_plain,
    logits,
    run_script,
    with_values_of,
)

T5 = "google/flan-t5-small"
TEXTS = ["Translate to German: The house is small.", "What is the capital of France?"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def encoded(name, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    return tokenizer, inputs


def both(name, scheme, quantized_layers):
    model = load(name, scheme)
    assert model.config._attn_implementation == "narrowgauge"
    assert sum(bool(each.scheme.weights) for each in layers_of(model).values()) == quantized_layers
    return model, with_values_of(model, load_plain(name))


def test_the_example_on_a_decoder(monkeypatch, capsys, tmp_path):
    name = checkpoints.CHAT_MODEL
    names = run_script(monkeypatch, "examples/transformers_generate.py", name, tmp_path)
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert "seven, eight" in printed

    model, inputs = load(tmp_path), names["inputs"].to("cpu")
    plain = with_values_of(model, load_plain(name))
    assert len(layers_of(model)) == 30 * 7
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(**inputs, **options) for each in (model, plain))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def test_bert(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, plain = both(name, "w4a16", 6 * 6)
    _, inputs = encoded(name)
    actual, expected = model(**inputs), plain(**inputs)
    assert_close(actual.last_hidden_state, expected.last_hidden_state)
    assert_close(actual.pooler_output, expected.pooler_output)

    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(**inputs)[0], actual[0])
    assert_close(load_plain(tmp_path)(**inputs)[0], actual[0])


def test_t5(tmp_path):
    model, plain = both(T5, "w8a16", 8 * 7 + 8 * 11)
    tokenizer, inputs = encoded(T5)
    tokens = model.generate(**inputs, max_new_tokens=8)
    assert torch.equal(tokens, plain.generate(**inputs, max_new_tokens=8))
    assert "Haus" in tokenizer.decode(tokens[0])
    text, rest = inputs.input_ids, {"attention_mask": inputs.attention_mask}
    expected = logits(plain, text, **rest, decoder_input_ids=tokens)
    actual = logits(model, text, **rest, decoder_input_ids=tokens)
    assert_close(actual, expected)

    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path), text, **rest, decoder_input_ids=tokens), actual)

    # In float16 the products that could overflow stay in float32, as transformers keeps them.
    halves = load(tmp_path, dtype=torch.float16)
    last = halves.encoder.block[-1].layer[-1].DenseReluDense
    assert last(torch.ones(1, 512, dtype=torch.float16)).dtype == torch.float32
    rounded = logits(halves, text, **rest, decoder_input_ids=tokens)
    assert oracles.relative_error(rounded, expected) < 2e-2


def test_whisper(tmp_path):
    name = "openai/whisper-tiny"
    model, plain = both(name, "w8a16", 4 * 6 + 4 * 10)
    seconds = np.arange(32000) / 16000
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = extractor(np.sin(2000 * seconds**2), sampling_rate=16000, return_tensors="pt")
    options = {"language": "en", "max_new_tokens": 3}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(sound.input_features, **options) for each in (model, plain))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))

    model.save_pretrained(tmp_path)
    again = load(tmp_path).generate(sound.input_features, **options)
    assert torch.equal(torch.stack(again.logits), torch.stack(actual.logits))


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_of_stable_diffusion_3(monkeypatch, device):
    torch.manual_seed(0)
    plain = JointTransformerBlock(64, num_attention_heads=2, attention_head_dim=32).eval()
    block = copy.deepcopy(plain).to(device)
    assert not narrowgauge.torch.quantize_(block, "w4a16", group_size=32).kept
    inputs = torch.randn(2, 21, 64), torch.randn(2, 5, 64), torch.randn(2, 64)
    with torch.no_grad():
        expected = with_values_of(block, plain)(*inputs)

        def attend(*operands, dropout_p, **options):
            return torch.ops.narrowgauge.attention(*operands, **options)

        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        actual = block(*(each.to(device) for each in inputs))
    for stream, expected_stream in zip(actual, expected, strict=True):
        assert_close(stream, expected_stream)
