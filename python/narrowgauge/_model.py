"""A language model: loading, logits and generation."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, overload

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _core, _launch, _locate, _options, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._generation import Generation
from narrowgauge._request import Request, Text, start, text_request
from narrowgauge._scheme import Scheme
from narrowgauge.distributed import Parallel, in_step

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from narrowgauge._tokenizer import Tokenizer

TokenIds = Sequence[int] | npt.NDArray[np.integer[Any]]


class GenerationKeywords(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop_tokens: Iterable[int]
    beams: int
    length_penalty: float
    draft: Model | None
    draft_tokens: int


class Model:
    """A decoder-only transformer on one device, or this rank's share of one. Made by `load`.

    Threads may share it, unless it is split among ranks.
    """

    def __init__(
        self, model: _core.Model, folder: Path, threads: int, parallel: Parallel | None = None
    ) -> None:
        self._model = model
        self._folder = folder.absolute()
        self._threads = threads
        self._parallel = parallel

    @property
    def device(self) -> str:
        return self._model.description.device.name

    @property
    def dtype(self) -> str:
        """Of activations, and of the cache unless that is quantized."""
        return self._model.description.dtype

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""
        return self._model.description.max_context

    @property
    def vocabulary_size(self) -> int:
        """The length of a row of logits. Padding can make it more than the tokenizer has."""
        return self._model.description.vocabulary

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, with no chat template.

        `add_special_tokens` adds the start token, if the model wants one and the text lacks it.
        """
        return self._tokenizer.encode(text, bool(add_special_tokens))

    def decode(self, tokens: TokenIds, *, skip_special_tokens: bool = False) -> str:
        """The text of token ids."""
        ids = _values.token_ids(tokens, range(self.vocabulary_size))
        return self._tokenizer.decode(ids, bool(skip_special_tokens))

    def logits(self, tokens: str | TokenIds) -> npt.NDArray[np.float32]:
        """The logits after each token, as `[tokens, vocabulary]`. Text goes through `encode`."""
        with in_step(self._parallel):
            return _arrays.to_numpy(self._model.logits(self._context(), self._token_ids(tokens)))

    def hidden_states(self, tokens: str | TokenIds) -> npt.NDArray[np.float32]:
        """The embedding and then each block's output, as `[layers + 1, tokens, hidden size]`.

        Unlike in transformers, the last has not passed the final norm. Text goes through `encode`.
        """
        with in_step(self._parallel):
            states = self._model.hidden_states(self._context(), self._token_ids(tokens))
        return _arrays.to_numpy(states)

    @overload
    def generate(
        self, prompt: Text, *, chat: bool = True, **options: Unpack[GenerationKeywords]
    ) -> str: ...
    @overload
    def generate(self, prompt: TokenIds, **options: Unpack[GenerationKeywords]) -> list[int]: ...
    def generate(self, prompt: Any, *, chat: bool = True, **options: Any) -> str | list[int]:
        """The whole of what `stream` yields: text for text or messages, ids for ids."""
        return _whole(prompt, self.stream(prompt, chat=chat, **options))

    @overload
    def stream(
        self, prompt: Text, *, chat: bool = True, **options: Unpack[GenerationKeywords]
    ) -> Generation[str]: ...
    @overload
    def stream(
        self, prompt: TokenIds, **options: Unpack[GenerationKeywords]
    ) -> Generation[int]: ...
    def stream(self, prompt: Any, *, chat: bool = True, **options: Any) -> Generation[Any]:
        """Continues a prompt, and yields the continuation as it comes.

        Args:
            prompt: Text, a list of `{"role": ..., "content": ...}` messages, or token ids.
            chat: Whether text becomes a user's message, if the model has a chat template.
            max_tokens: The most to generate; 256 by default.
            temperature: 0, the default, is greedy.
            top_k: Samples among so many of the likeliest tokens; 0 keeps all.
            top_p: Of those, samples among the likeliest that hold this much probability.
            seed: The same seed gives the same sample. By default a fresh one is drawn.
            stop_tokens: Token ids that end generation, besides the model's own.
            beams: Above 1, searches with so many beams. The result comes all at the end.
            length_penalty: Finished beams are ranked by log-probability over length to this power.
            draft: A cheaper model with the same tokenizer, on the same device, whose guesses this
                one checks several at a time. It changes the speed and not the tokens.
            draft_tokens: The most that it guesses ahead; 4 by default.
        """
        return self.stream_batch([prompt], chat=chat, **options)[0]

    @overload
    def generate_batch(
        self, prompts: Iterable[Text], *, chat: bool = True, **options: Unpack[GenerationKeywords]
    ) -> list[str]: ...
    @overload
    def generate_batch(
        self, prompts: Iterable[TokenIds], **options: Unpack[GenerationKeywords]
    ) -> list[list[int]]: ...
    def generate_batch(self, prompts: Any, *, chat: bool = True, **options: Any) -> list[Any]:
        """What `generate` gives for each prompt, from steps that they share."""
        prompts = _prompt_list(prompts)
        return list(map(_whole, prompts, self.stream_batch(prompts, chat=chat, **options)))

    @overload
    def stream_batch(
        self, prompts: Iterable[Text], *, chat: bool = True, **options: Unpack[GenerationKeywords]
    ) -> list[Generation[str]]: ...
    @overload
    def stream_batch(
        self, prompts: Iterable[TokenIds], **options: Unpack[GenerationKeywords]
    ) -> list[Generation[int]]: ...
    def stream_batch(
        self, prompts: Any, *, chat: bool = True, draft: object = None, **options: Any
    ) -> list[Generation[Any]]:
        """What `stream` gives for each prompt. Reading from any of them advances them all."""
        with in_step(self._parallel):
            return self._start(_prompt_list(prompts), chat, draft, options)

    def __repr__(self) -> str:
        return f"Model({str(self._folder)!r}, device={self.device!r}, dtype={self.dtype!r})"

    def _start(
        self, prompts: list[Any], chat: bool, draft: object, options: dict[str, Any]
    ) -> list[Generation[Any]]:
        native = _options.generation_options(**options)
        if isinstance(draft, Model):
            native.draft = draft._model
        elif draft is not None:
            raise InvalidArgument(f"draft must be a Model from load, but is {draft!r:.80}")
        if len({_is_text(prompt) for prompt in prompts}) > 1:
            raise InvalidArgument("a batch must be all text and messages, or all token ids")
        requests = [self._request(prompt, native, chat) for prompt in prompts]
        if not requests:
            return []
        return start(requests, native, self._model, self._context(), self._parallel)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        from narrowgauge._tokenizer import Tokenizer

        return Tokenizer(self._folder)

    def _request(self, prompt: Any, options: _core.GenerationOptions, chat: bool) -> Request[Any]:
        if not _is_text(prompt):
            return Request(_values.token_ids(prompt), iter)
        return text_request(
            prompt, options, chat=chat, tokenizer=self._tokenizer, vocabulary=self.vocabulary_size
        )

    def _token_ids(self, text: str | TokenIds) -> list[int]:
        return self.encode(text) if isinstance(text, str) else _values.token_ids(text)

    def _context(self) -> _core.Context:
        """Each run has its own, so that runs can overlap."""
        return _core.Context(self._model.description.device, self._threads)


def _prompt_list(prompts: object) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidArgument(
            f"a batch must be a list of prompts, but is a {type(prompts).__name__}"
        )
    return list(prompts)


def _whole(prompt: object, generation: Generation[Any]) -> str | list[int]:
    return "".join(generation) if _is_text(prompt) else list(generation)


def _is_text(prompt: object) -> bool:
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
        raise InvalidArgument(
            "a prompt must be text, a list of messages or a list of token ids, "
            f"but is a {type(prompt).__name__}"
        )
    if isinstance(prompt, str):
        return True
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def load(
    model: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    device: str = "auto",
    scheme: str | Scheme | None = None,
    head_scheme: str | Scheme | None = None,
    group_size: int | None = None,
    weight_only: bool = False,
    dtype: object = None,
    kv_cache: str = "float",
    math: str = "exact",
    threads: int | None = None,
    max_context: int | None = None,
    revision: str | None = None,
    tensor_parallel: int | None = None,
    expert_parallel: int | None = None,
    context_parallel: int | None = None,
    parallel: Parallel | None = None,
) -> Model:
    """Loads a model, and quantizes it on the way.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        adapter: The folder of a LoRA or DoRA adapter, as peft saves it.
        device: "cpu", "cuda", "cuda:N" or "reference". "auto" takes a GPU that the model fits on.
        scheme: What the blocks' weights are quantized to. By default they stay as stored.
        head_scheme: The same for the output head.
        group_size: Inputs that share a scale in `scheme`: a multiple of 32, or 0 for a whole row.
            The head follows if it has the same scheme.
        weight_only: Leaves activations unquantized, whatever the schemes.
        dtype: Of activations. By default, float32 on a CPU and the checkpoint's type on a GPU.
        kv_cache: "float" keeps keys and values in `dtype`. "int8" and "fp8" quantize them, by the
            checkpoint's scales if it has any for that type, and else by each token's own.
        math: "fast" permits the shortcuts that docs/formats.md lists.
        threads: CPU threads. By default, OpenMP's choice.
        max_context: Lowers the model's own limit on the length of a sequence.
        revision: A branch, tag or commit on the hub.
        tensor_parallel, expert_parallel, context_parallel: Among how many of torchrun's processes
            the weights' widths, the experts and the tokens are split; see docs/parallel.md. All
            of them make the same calls, and get the same results.
        parallel: In place of those three, groups of the caller's own.
    """
    options = _options.LoadOptions(
        adapter=adapter,
        device=device,
        scheme=scheme,
        head_scheme=head_scheme,
        group_size=group_size,
        weight_only=weight_only,
        dtype=dtype,
        kv_cache=kv_cache,
        math=math,
        threads=threads,
        max_context=max_context,
    ).native()
    groups = _launch.Split(
        tensor_parallel=tensor_parallel,
        expert_parallel=expert_parallel,
        context_parallel=context_parallel,
        parallel=parallel,
    ).apply(options, device)
    with in_step(groups):
        require_device(options)
        folder = _locate.find_model(model, revision)
        loaded = _core.load_model(folder, options)
    for warning in loaded.description.warnings:
        warnings.warn(warning, stacklevel=2)
    return Model(loaded, folder, options.threads, groups)


def require_device(options: _core.LoadOptions) -> None:
    """Says that a device is missing before a download rather than after it."""
    if options.device is not None:
        _core.Hardware.of(options.device)
