"""Makes batches pytrees as soon as JAX is imported, before or after this package."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ._batch import FOR_THE_LOSS, FOR_THE_TABLE, Batch
from ._ragged import Ragged


def register_once_jax_is_imported() -> None:
    if sys.modules.get("jax"):
        _register_if_offered()
    else:
        sys.meta_path.insert(0, _JaxFinder())


def _register_if_offered() -> None:
    # A JAX that is too old for this must not keep either package from being imported.
    with suppress(ImportError, AttributeError):
        register()


class _JaxFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "jax" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_if_offered()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


_is_registered = False


def register() -> None:
    global _is_registered
    trees = importlib.import_module("jax.tree_util")
    if not _is_registered:
        _is_registered = True
        trees.register_pytree_with_keys(Batch, _flatten, _unflatten)
        trees.register_pytree_node(
            Ragged,
            lambda ragged: ((ragged.values, ragged.offsets), None),
            lambda _, parts: Ragged._unchecked(*parts),
        )


_Outline = tuple[tuple[str, ...], tuple[str, ...]]


def _flatten(batch: Batch[Any]) -> tuple[list[tuple[Any, Any]], _Outline]:
    trees, own = sys.modules["jax.tree_util"], vars(batch)
    extras = {name: own[name] for name in FOR_THE_LOSS if own.get(name) is not None}
    extras |= {"masks": dict(batch.masks)} if batch.masks else {}
    # JAX would cut ids to 32 bits.
    halves = {name: _halves(own[name]) for name in FOR_THE_TABLE if own.get(name) is not None}
    extras["_id_halves"] = {**batch._id_halves, **halves}
    children = [(trees.DictKey(name), value) for name, value in batch.items()]
    children += [(trees.GetAttrKey(name), value) for name, value in extras.items()]
    return children, (tuple(batch), tuple(extras))


def _unflatten(outline: _Outline, children: Sequence[Any]) -> Batch[Any]:
    (names, extras), values = outline, list(children)
    batch: Batch[Any] = Batch(zip(names, values, strict=False))
    vars(batch).update(zip(extras, values[len(names) :], strict=True))
    return batch


def _halves(ids: Any) -> Any:
    if isinstance(ids, Ragged):
        return ids._map(_halves, lambda offsets: offsets)
    import numpy as np

    return np.ascontiguousarray(ids).view(np.uint32).reshape(*ids.shape, 2)
