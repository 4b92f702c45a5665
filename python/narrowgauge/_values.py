"""Checks of single arguments, so that a wrong one gets a message and not a signature."""

import contextlib
import enum
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, SupportsFloat, TypeVar

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument

Choice = TypeVar("Choice", bound=enum.Enum)
Item = TypeVar("Item")
Native_co = TypeVar("Native_co", covariant=True)

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
THREADS = range(1, _core.MAX_THREADS + 1)
DTYPES = ("float32", "float16", "bfloat16")


class Described(Protocol[Native_co]):
    def _native(self) -> Native_co: ...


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


def optional_integer(name: str, value: int | None) -> int | None:
    return None if value is None else integer(name, value)


def real(name: str, value: SupportsFloat) -> float:
    """Takes the scalars of NumPy and torch too, but no text, which `float` would parse."""
    if not isinstance(value, str | bytes | bytearray):
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value)
    raise InvalidArgument(f"{name} must be a floating-point number, but is {value!r:.80}")


def optional_real(name: str, value: float | None) -> float | None:
    return None if value is None else real(name, value)


def text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, but is {value!r:.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{name} must be valid Unicode, but is not at character {error.start}"
        ) from None
    return value


def token_ids(tokens: Iterable[int], limits: range = INT32) -> list[int]:
    if isinstance(tokens, bytes | bytearray) or not isinstance(tokens, Iterable):
        raise InvalidArgument(
            f"token ids must be a list of integers, but are a {type(tokens).__name__}"
        )
    return [integer("a token id", token, limits) for token in tokens]


def integers(name: str, values: Iterable[int], limits: range = INT64) -> list[int]:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} must be a list of integers, but is {values!r:.80}")
    return [integer(f"an element of {name}", value, limits) for value in values]


def thread_count(threads: int | None) -> int:
    """The library takes 0 for OpenMP's default."""
    return 0 if threads is None else integer("threads", threads, THREADS)


def type_name(dtype: object) -> str:
    """Takes a name, or the dtype object of NumPy or torch."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def element_name(dtype: object) -> str:
    """Of any type that the library knows."""
    _core.bit_width(name := type_name(dtype))
    return name


def dtype_name(dtype: object) -> str:
    """Of a type for activations."""
    name = type_name(dtype)
    if name not in DTYPES:
        raise InvalidArgument(f"dtype must be one of {', '.join(DTYPES)}, but is {name!r:.80}")
    return name


def one_of(name: str, value: str, names: Collection[str]) -> str:
    if not isinstance(value, str) or value not in names:
        raise InvalidArgument(f"{name} must be one of {', '.join(names)}, but is {value!r:.80}")
    return value


def choice(name: str, value: str, choices: type[Choice]) -> Choice:
    return choices[one_of(name, value, choices.__members__)]


def instance(name: str, value: Item, *kinds: type) -> Item:
    if not isinstance(value, kinds):
        names = " or ".join(kind.__qualname__ for kind in kinds)
        raise InvalidArgument(f"{name} must be a {names}, but is a {type(value).__name__}")
    return value


def optional_native(name: str, value: Described[Item] | None, *kinds: type) -> Item | None:
    return None if value is None else instance(name, value, *kinds)._native()


def scale_layout(name: str) -> _core.ScaleLayout:
    return choice("a scale layout", name, _core.ScaleLayout)


def pair(name: str, value: Sequence[Item]) -> Sequence[Item]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidArgument(f"{name} must be a pair of numbers, but is {value!r:.80}")
    return value


def clamp(limits: tuple[float, float] | None) -> _core.Clamp | None:
    if limits is None:
        return None
    return _core.Clamp(*(real("a limit of clamp", limit) for limit in pair("clamp", limits)))


def shape(extents: Sequence[int]) -> list[int]:
    return [integer("an extent", extent) for extent in extents]
