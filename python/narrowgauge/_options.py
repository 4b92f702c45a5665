"""From the keywords that users give to the library's options."""

import dataclasses
import operator
from collections.abc import Callable, Iterable

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
THREADS = range(1, _core.MAX_THREADS + 1)
DTYPES = ("float32", "float16", "bfloat16")


def integer(name: str, value: int, limits: range = INT64) -> int:
    """Checks only that the library can be given the value; it has rules of its own."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, but is {value!r:.80}") from None
    if number not in limits:
        raise InvalidArgument(
            f"{name} must be between {limits.start} and {limits.stop - 1}, but is {number}"
        )
    return number


def token_ids(tokens: Iterable[int]) -> list[int]:
    if isinstance(tokens, bytes | bytearray) or not isinstance(tokens, Iterable):
        raise InvalidArgument(
            f"token ids must be a list of integers, but are a {type(tokens).__name__}"
        )
    return [integer("a token id", token, INT32) for token in tokens]


def thread_count(threads: int | None) -> int:
    """The library takes 0 for OpenMP's default."""
    return 0 if threads is None else integer("threads", threads, THREADS)


def dtype_name(dtype: object) -> str:
    """Takes a name, or the dtype object of NumPy or torch."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidArgument(f"dtype must be one of {', '.join(DTYPES)}, but is {name!r:.80}")
    return name


def make_scheme(name: str, group_size: int | None, weight_only: bool) -> _core.Scheme:
    if not isinstance(name, str):
        names = ", ".join(_core.Scheme.names())
        raise InvalidArgument(f"a scheme must be one of the names {names}, but is {name!r:.80}")
    scheme = _core.Scheme.named(name)
    if weight_only:
        scheme = scheme.weight_only()
    if group_size is not None:
        scheme = scheme.with_group_size(integer("group_size", group_size))
    return scheme


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """See `narrowgauge.load`."""

    device: str = "auto"
    scheme: str | None = None
    head_scheme: str | None = None
    group_size: int | None = None
    weight_only: bool = False
    dtype: object = None
    threads: int | None = None
    max_context: int | None = None

    def native(self, progress: Callable[[int, int], None] = lambda *_: None) -> _core.LoadOptions:
        """Any `progress`, the default too, gives Python its chance to notice Ctrl-C."""
        options = _core.LoadOptions()
        options.progress = progress
        options.threads = thread_count(self.threads)
        if self.device != "auto":
            options.device = _core.Device.named(str(self.device))
        if self.scheme is not None:
            options.scheme = make_scheme(self.scheme, self.group_size, self.weight_only)
        elif self.group_size is not None:
            raise InvalidArgument("a group size needs a scheme to apply to, such as w4a16")
        if self.head_scheme is not None:
            group_size = self.group_size if self.head_scheme == self.scheme else None
            options.head_scheme = make_scheme(self.head_scheme, group_size, self.weight_only)
        if self.dtype is not None:
            options.dtype = dtype_name(self.dtype)
        if self.max_context is not None:
            options.max_context = integer("max_context", self.max_context)
        return options


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """See `Model.stream`."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: Iterable[int] = ()

    def native(self) -> _core.GenerationOptions:
        options = _core.GenerationOptions()
        options.max_tokens = integer("max_tokens", self.max_tokens)
        options.temperature = float(self.temperature)
        options.top_k = integer("top_k", self.top_k)
        options.top_p = float(self.top_p)
        options.seed = integer("seed", self.seed, UINT64)
        options.stop_tokens = token_ids(self.stop_tokens)
        return options
