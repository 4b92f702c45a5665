"""Which of a checkpoint's modules make up each of vLLM's layers. It needs no vLLM."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from narrowgauge import _core
from narrowgauge._errors import CheckpointError
from narrowgauge.vllm._intake import Intake

# Some models merge these without declaring it.
_USUAL_MERGES = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}
_BLOCK = re.compile(r".*?\.\d+\.")


class Catalogue:
    """Takes and gives vLLM's names for modules, while messages have the checkpoint's."""

    def __init__(
        self, folder: Path, rename: Callable[[str], str], warn: Callable[[str], None]
    ) -> None:
        """`rename` maps a tensor's name in the checkpoint to its name in vLLM."""
        self._checkpoint = _core.RelayedCheckpoint(folder)
        self._warn = warn
        quantized = self._checkpoint.quantized_modules()
        self._stored_names = {
            rename(f"{module}.weight").removesuffix(".weight"): module
            for module in [*self._checkpoint.float_modules(), *sorted(quantized)]
        }
        self._quantized = {name for name, each in self._stored_names.items() if each in quantized}
        self._claimed: set[str] = set()
        self._is_checked = False

    @property
    def kv_cache(self) -> str:
        """The type that the KV cache was calibrated for, if the checkpoint names one."""
        return self._checkpoint.summary().kv_cache

    def claim_linear(self, layer: str, merges: Mapping[str, Sequence[str]]) -> list[str]:
        """The modules of a layer, in the order of its outputs. Empty if none is quantized."""
        parent, dot, leaf = layer.rpartition(".")
        parts = {**_USUAL_MERGES, **merges}.get(leaf, [leaf])
        modules = [layer] if layer in self._stored_names else [parent + dot + p for p in parts]
        if self._quantized.isdisjoint(modules):
            return []
        self._claim(modules)
        return modules

    def claim_experts(self, layer: str) -> bool:
        """Whether any expert of a layer is quantized. Raises unless each has modules of its own."""
        modules = sorted(name for name in self._quantized if name.startswith(f"{layer}."))
        self._claim(modules)
        for module in modules:
            if not module.removeprefix(f"{layer}.").partition(".")[0].isdecimal():
                raise CheckpointError(
                    f'"{self._stored_names[module]}" is a stack of quantized experts, but inside '
                    "vLLM each expert must have modules of its own"
                )
        return bool(modules)

    def intake(self, module: str, *, weight_only: bool) -> Intake:
        if module not in self._stored_names:
            raise CheckpointError(f'vLLM\'s model needs "{module}", which the checkpoint lacks')
        intake = Intake(self._checkpoint, self._stored_names[module], weight_only=weight_only)
        for warning in intake.outline.warnings:
            self._warn(warning)
        return intake

    def check_claims(self) -> None:
        """Raises if a block of this rank has a quantized module that no layer has claimed.

        vLLM may load such a module's codes as floats, and pass over their scales.
        """
        if self._is_checked:
            return
        blocks = {_block_of(module) for module in self._claimed} - {None}
        for module in sorted(self._quantized - self._claimed):
            if _block_of(module) in blocks:
                raise CheckpointError(
                    f'"{self._stored_names[module]}" is quantized, but vLLM\'s model has no layer '
                    "of that name that can be"
                )
        self._is_checked = True

    def _claim(self, modules: Sequence[str]) -> None:
        self._claimed.update(modules)
        self._is_checked = False


def _block_of(module: str) -> str | None:
    match = _BLOCK.match(module)
    return match[0] if match else None
