"""Finding the layers whose weights a model computes with itself, as Mamba does with `dt_proj`.

Nothing declares them, so the model's source is read. One that is missed fails when it is used.
"""

import ast
import fnmatch
import functools
import inspect
import re
import sys

import torch

_WITHOUT_VALUES = ("dtype", "device", "shape", "size")
_NOT_IN_FORWARD = re.compile(r"init|tie_|resize|embeddings$")
_ONLY_IN_TRAINING = re.compile(r"self\.training($| and )")


def modules_read_directly(model: torch.nn.Module) -> set[str]:
    patterns = {
        f"{path}.{child}".lstrip(".")
        for path, module in model.named_modules()
        for base in type(module).__mro__
        if base.__module__.startswith("transformers.models.")
        for child in _reads_by_class(base.__module__).get(base.__name__, ())
    }
    names = [name for name, _ in model.named_modules()]
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


@functools.cache
def _reads_by_class(module: str) -> dict[str, set[str]]:
    source = ast.parse(inspect.getsource(sys.modules[module]))
    return {
        definition.name: {
            child
            for method in definition.body
            if isinstance(method, ast.FunctionDef) and not _NOT_IN_FORWARD.search(method.name)
            for child in _reads_in(method)
        }
        for definition in source.body
        if isinstance(definition, ast.ClassDef)
    }


def _reads_in(node: ast.AST) -> set[str]:
    """`X` for each use of the values of `self.X.weight`, and `*.X` for `variable.X.weight`."""
    match node:
        case ast.Attribute(attr=name) if name in _WITHOUT_VALUES:
            return set()
        case ast.Call(func=ast.Name(id="isinstance")):
            return set()
        case ast.If(test=test) if _ONLY_IN_TRAINING.match(ast.unparse(test)):
            return {child for part in node.orelse for child in _reads_in(part)}
        case ast.Attribute(attr="weight", value=ast.Attribute() as owner):
            root, _, child = ast.unparse(owner).partition(".")
            return {child if root == "self" else f"*.{child}"}
    return {child for part in ast.iter_child_nodes(node) for child in _reads_in(part)}
