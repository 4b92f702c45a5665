"""Packing a model's layers one at a time, as transformers loads their parameters."""

from __future__ import annotations

import dataclasses
import functools
import re

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import CheckpointError, InvalidArgument
from narrowgauge._weight import QuantizedWeight, wrap
from narrowgauge.transformers._checkpoint import Checkpoint
from narrowgauge.transformers._experts import Experts
from narrowgauge.transformers._layers import Float32Linear, Layer, Linear, Placement, Tensors
from narrowgauge.transformers._tracing import has_whole_rows, is_tracer
from narrowgauge.transformers._weight_readers import modules_read_directly

_IN_BLOCK = re.compile(r"(^|\.)\d+\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A scheme of None leaves weights as they are stored."""

    scheme: _core.Scheme | None
    head_scheme: _core.Scheme | None
    device: torch.device
    math: str


@dataclasses.dataclass
class _Site:
    """A module that a layer can replace."""

    module: torch.nn.Module
    kind: type[Layer]
    scheme: _core.Scheme | None
    is_router: bool
    dtype: torch.dtype
    arrived: Tensors = dataclasses.field(default_factory=dict)
    layer: Layer | None = None

    @functools.cached_property
    def parameter_names(self) -> set[str]:
        return {name for name, _ in self.module.named_parameters()}


class Packer:
    """The model keeps its own modules, without their weights, until `install`.

    Until then transformers may initialise, tie and inspect them as it always does.
    """

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self._checkpoint = checkpoint
        self._recipe = recipe
        self._sites: dict[str, _Site] = {}
        self._decoded: list[str] = []
        self._unquantized: list[str] = []
        self.warnings: set[str] = set()

    def survey(self, model: transformers.PreTrainedModel) -> None:
        """Takes the model while it has no memory."""
        self.model = model
        self._dtype = model.config.dtype
        self._tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        modules = dict(model.named_modules())
        routers = tuple(
            f"{parent}.{name}"
            for parent, module in modules.items()
            for name, child in module.named_children()
            if hasattr(module, "experts") and _is_router(name, child)
        )
        head = model.get_output_embeddings()
        read_directly = modules_read_directly(model)
        for name, module in modules.items():
            is_router = name.startswith(routers)
            scheme = self._recipe.scheme if _IN_BLOCK.search(f"{name}.") and not is_router else None
            if module is head:
                scheme = self._recipe.head_scheme
            kind = next((each for each in (Linear, Experts) if each.replaces(module)), None)
            if kind and name not in read_directly:
                self._sites[name] = self._site(name, kind, scheme, is_router=is_router)
            elif scheme is not None and (kind or _is_foreign_layer(module)):
                self._unquantized.append(name)
        if self._recipe.head_scheme is not None and not Linear.replaces(head):
            raise InvalidArgument(
                f"head_scheme needs an output head, which {type(model).__name__} lacks"
            )

    def receive(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Takes a parameter or a buffer, and returns what the model gets in its place."""
        expected = self.model.get_parameter_or_buffer(name)
        path, _, leaf = name.rpartition(".")
        site = self._sites.get(path)
        is_traced = expected.is_floating_point() and is_tracer(value)
        if is_traced and site and isinstance(site.module, Conv1D):
            value = value.mT  # Codes are [N, K] whatever module they are for.
        shape = self._checkpoint.shape(value) if is_traced else list(value.shape)
        if shape != list(expected.shape):
            found = f"has shape {shape}" if shape else "is quantized in a layout that is not read"
            raise CheckpointError(
                f"the checkpoint's {name} {found}, but config.json implies {list(expected.shape)}"
            )

        has_codes = is_traced and self._checkpoint.is_quantized(value)
        if site is None or not (has_codes or self._packs_floats(site, name)):
            if has_codes:
                self._decoded.append(name.removesuffix(".weight"))
            return self._checkpoint.values(value, self._dtype_of(name)) if is_traced else value
        site.arrived[leaf] = value
        if all(each in site.arrived or _is_loaded(site, each) for each in site.parameter_names):
            self._pack(path, site)
        if name in self._tied and is_traced:
            return self._checkpoint.values(value, site.dtype)
        if leaf.endswith("bias") or name in self._tied:
            return value
        return torch.full((), torch.nan, dtype=site.dtype, device="cpu").expand(expected.shape)

    def install(self, missing: set[str]) -> None:
        """`missing` are the parameters that transformers had to make up."""
        model = self.model
        lost = sorted(
            name
            for name in missing
            if _IN_BLOCK.search(name) and model.get_parameter_or_buffer(name).ndim > 1
        )
        if lost:
            raise CheckpointError(f"the checkpoint lacks {_first_few(lost)}")
        for path, site in self._sites.items():
            if site.layer is None and (site.arrived or not self._stays(path, site)):
                self._pack(path, site)
        for path, site in self._sites.items():
            if site.layer is not None:
                self._replace(path, site)
        fates = {"are decoded to floats": self._decoded, "stay unquantized": self._unquantized}
        self.warnings |= {
            f"modules that no layer of narrowgauge can replace {fate}: {_first_few(names)}"
            for fate, names in fates.items()
            if names
        }

    def _site(
        self, path: str, kind: type[Layer], scheme: _core.Scheme | None, *, is_router: bool
    ) -> _Site:
        module = self.model.get_submodule(path)
        if kind is Linear and self._dtype_of(f"{path}.weight") != self._dtype:
            return _Site(module, Float32Linear, scheme, is_router, torch.float32)
        return _Site(module, kind, scheme, is_router, self._dtype)

    def _dtype_of(self, name: str) -> torch.dtype:
        plan = self.model._get_dtype_plan(self._dtype)
        return next((plan[each] for each in plan if re.search(each, name)), self._dtype)

    def _packs_floats(self, site: _Site, name: str) -> bool:
        if name.endswith("bias"):
            return bool(site.arrived)
        # Whether weights are tied is settled only once all are loaded.
        return not site.is_router and name not in self._tied

    def _stays(self, path: str, site: _Site) -> bool:
        """transformers finds routers by their class, and a tied head would be a second copy."""
        ties = self.model.all_tied_weights_keys
        is_tied = f"{path}.weight" in {*ties, *ties.values()}
        return site.is_router or (is_tied and site.scheme is None)

    def _pack(self, path: str, site: _Site) -> None:
        tensors = dict(site.module.named_parameters()) | site.arrived
        placement = Placement(device=self._recipe.device, math=self._recipe.math, dtype=site.dtype)
        to_weight = functools.partial(self._weight, site)
        try:
            site.layer = site.kind.of(site.module, tensors, to_weight, placement)
        except InvalidArgument as error:
            raise CheckpointError(f"{path}: {error}") from None
        site.arrived.clear()

    def _weight(self, site: _Site, matrix: torch.Tensor) -> QuantizedWeight:
        scheme = site.scheme or _core.Scheme()
        if is_tracer(matrix):
            if not has_whole_rows(matrix):
                raise InvalidArgument("its codes are stored transposed, which is not read")
            has_codes = self._checkpoint.is_quantized(matrix)
            if has_codes and site.scheme is None:
                return wrap(self._checkpoint.weight(matrix))
            if has_codes and scheme.weights:
                self.warnings.add(
                    f"weights that are already quantized are requantized to {scheme.name}, so the "
                    "errors of both add up; without a scheme they are used as stored"
                )
            matrix = self._checkpoint.values(
                matrix, torch.float32 if scheme.weights else site.dtype
            )
        # Other engines take one size of groups for all of an expert's modules.
        inputs = set(matrix.shape) if site.kind is Experts else {matrix.shape[1]}
        # As `narrowgauge quantize` would, so that the model can be saved.
        storable = _core.storable_scheme(scheme, inputs, _values.type_name(self._dtype))
        if storable.warning:
            self.warnings.add(storable.warning)
        return wrap(_core.quantize(_arrays.view(matrix), storable.scheme))

    def _replace(self, path: str, site: _Site) -> None:
        model = self.model
        model.set_submodule(path, site.layer)
        was_tied = model.all_tied_weights_keys.pop(f"{path}.weight", None)
        if was_tied and not model.all_tied_weights_keys:
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False


def _is_loaded(site: _Site, leaf: str) -> bool:
    return leaf.endswith("bias") and not site.module.get_parameter(leaf).is_meta


def _is_router(name: str, neighbour_of_experts: torch.nn.Module) -> bool:
    return name in ("gate", "router") or Linear.replaces(neighbour_of_experts)


def _is_foreign_layer(module: torch.nn.Module) -> bool:
    has_stack = any(each.ndim == 3 for each in module.parameters(recurse=False))
    is_experts = has_stack and "Experts" in type(module).__name__
    return is_experts or isinstance(module, torch.nn.Linear | torch.nn.MultiheadAttention)


def _first_few(names: list[str]) -> str:
    rest = len(names) - 3
    return ", ".join(names[:3]) + (f" and {rest} more" if rest > 0 else "")
