"""Tokenizers and chat templates."""

import json

import pytest
import tokenizers
import transformers

import checkpoints
import narrowgauge
from narrowgauge._tokenizer import Tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & clear."},
    {"role": "user", "content": "Grüße?"},
    {"role": "assistant", "content": " Hello. "},
    {"role": "user", "content": "Why?"},
]

# Uses whitespace control, loop control, a filter and a tag that plain Jinja treats otherwise.
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}answer:{% endif %}"""


def write_tokenizer(folder, **config):
    """As Llama 2's: a start token, a mark for spaces, and bytes for whatever is not a letter."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += "abcdefghijklmnopqrstuvwxyz"
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def expected_chat(source, messages):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_the_real_chat_template_matches_transformers():
    model = narrowgauge.load(checkpoints.CHAT_MODEL, device="cpu")
    question = [{"role": "user", "content": "Why?"}]
    assert model.stream("Why?").prompt_tokens == expected_chat(checkpoints.CHAT_MODEL, question)
    assert model.stream(MESSAGES).prompt_tokens == expected_chat(checkpoints.CHAT_MODEL, MESSAGES)
    plain = transformers.AutoTokenizer.from_pretrained(checkpoints.CHAT_MODEL).encode("Why?")
    assert model.stream("Why?", chat=False).prompt_tokens == plain


@pytest.mark.parametrize("place", ["config", "named", "file"])
def test_a_template_is_found_wherever_transformers_finds_it(tmp_path, place):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    template = {"config": TEMPLATE, "named": named, "file": "outdated"}[place]
    tokens = write_tokenizer(tmp_path, chat_template=template).encode_chat(MESSAGES)
    assert tokens == expected_chat(tmp_path, MESSAGES)
    assert tokens.count(1) == 1


def test_files_saved_on_windows_read_the_same(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    expected = write_tokenizer(tmp_path).encode_chat(MESSAGES)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Tokenizer(tmp_path).encode_chat(MESSAGES) == expected


def test_plain_text_gets_one_start_token(tmp_path):
    tokenizer = write_tokenizer(tmp_path, bos_token={"content": "<s>", "special": True})
    for text in ("a long text", "<s>a long text"):
        tokens = tokenizer.encode(text)
        assert (tokens[0], tokens.count(1)) == (1, 1)
        assert "".join(tokenizer.decode_stream(iter(tokens))) == "a long text"


def test_streaming_keeps_spaces_and_whole_characters(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    prompt, tokens = tokenizer.encode("go"), tokenizer.encode("go to 東京 🚆")
    continuation = tokens[len(prompt) :]
    assert list(tokenizer.decode_stream(iter(continuation), prompt)) == list(" to 東京 🚆")
    assert "".join(tokenizer.decode_stream(iter(continuation[:-1]), prompt)) == " to 東京 "


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (TEMPLATE, narrowgauge.InvalidArgument, "no tools"),
        (None, narrowgauge.InvalidArgument, "no chat template"),
        ("{% if %}", narrowgauge.CheckpointError, "chat template"),
        ("{{ messages.append(1) }}", narrowgauge.CheckpointError, "unsafe"),
        ("{{ ''.__class__.__mro__ }}", narrowgauge.CheckpointError, "unsafe"),
    ],
)
def test_template_failures(tmp_path, template, error, message):
    tokenizer = write_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(error, match=message):
        tokenizer.encode_chat([{"role": "tool", "content": ""}])


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": 7}])
def test_a_message_needs_text(tmp_path, content):
    tokenizer = write_tokenizer(tmp_path, chat_template=TEMPLATE)
    with pytest.raises(narrowgauge.InvalidArgument, match="both strings"):
        tokenizer.encode_chat([{"role": "user", **content}])


def test_the_tokenizer_is_read_only_for_text(folder):
    (folder / "tokenizer.json").write_text("damaged")
    model = narrowgauge.load(folder, device="cpu")
    assert len(model.generate([1, 2], max_tokens=2)) == 2
    with pytest.raises(narrowgauge.CheckpointError, match=r"tokenizer\.json"):
        model.generate("text")


def test_a_model_encodes_and_decodes(folder):
    write_tokenizer(folder)
    model = narrowgauge.load(folder, device="cpu")
    space, seven = 3, 4 + ord("7")
    assert model.encode("7") == [1, space, seven]
    assert model.encode("7", add_special_tokens=False) == [space, seven]
    assert model.decode([1, space, seven]) == "<s> 7"
    assert model.decode([1, space, seven], skip_special_tokens=True) == "7"
    assert model.vocabulary_size == 211
    assert model.logits("7").tolist() == model.logits([1, space, seven]).tolist()
    with pytest.raises(narrowgauge.InvalidArgument, match="between 0 and 210, but is 211"):
        model.decode([211])
    with pytest.raises(narrowgauge.InvalidArgument, match="must be a string"):
        model.encode(["7"])


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("ab\udc80", "a prompt"),
        ([MESSAGES[0], {"role": "user", "content": "ab\udc80"}], "the content of message 1"),
    ],
)
def test_invalid_unicode_is_placed_in_the_users_own_text(folder, prompt, subject):
    write_tokenizer(folder, chat_template=TEMPLATE)
    with pytest.raises(narrowgauge.InvalidArgument, match=f"^{subject} .* at character 2$"):
        narrowgauge.load(folder, device="cpu").generate(prompt)
