"""Deals the sources of an import out to the shards."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from .._errors import InvalidInputError
from .._records import ImportSummary
from ._link import Link

_URL = re.compile(r"\w\w+:/")
_SKIPPED = "skipped, since it is already in the table; again=True imports it anyway"


def import_dataset(
    link: Link, table: str, sources: Iterable[str | PathLike[str]], options: dict[str, Any]
) -> ImportSummary:
    paths = [str(source) for source in sources]
    paths = [path if _URL.match(path) else str(Path(path).absolute()) for path in paths]
    if not options.get("again"):
        paths = list(dict.fromkeys(paths))
    if not paths:
        raise InvalidInputError("there are no sources to import")
    # These two options reach across sources, which must then stay together.
    are_joined = options.get("join") or options.get("max_episodes") is not None
    units = [paths] if are_joined else [[path] for path in paths]
    is_dry = options.pop("dry_run", False)

    # Every shard is asked about every source, since an earlier call may have dealt differently.
    previews = [
        link.ask_all("import_dataset", table, unit, options | {"dry_run": True}) for unit in units
    ]
    _check_fields(link, table, previews)
    dealt = _deal(link.ask_all("on_table", table, "__len__", (), {}), units, previews)
    calls = {shard: (table, own, options | {"dry_run": is_dry}) for shard, own in dealt.items()}
    parts = [reply.value for reply in link.call("import_dataset", calls, repeats=False).values()]

    def position(path: Path | str) -> int:
        return next((n for n, given in enumerate(paths) if Path(path).is_relative_to(given)), 0)

    imported = [source for part in parts for source in part.sources]
    imported.sort(key=lambda source: position(source.path))
    for source in imported:
        for warning in [_SKIPPED] if source.skipped else source.warnings:
            warnings.warn(f"{source.path}: {warning}", stacklevel=3)
    totals = {
        name: sum(getattr(part, name) for part in parts)
        for name in ("steps", "episodes", "evicted_steps")
    }
    summary: ImportSummary = replace(parts[0], sources=imported, **totals)
    return summary


def _check_fields(link: Link, table: str, previews: list[list[ImportSummary]]) -> None:
    """No shard would notice that its sources differ from another's."""
    schemas = [schema for schema in link.ask_all("attribute", table, "schema") if schema]
    expected = schemas[0] if schemas else previews[0][0].fields
    for by_shard in previews:
        for preview in by_shard:
            if preview.fields and expected and preview.fields != expected:
                name = min(name for name, _ in preview.fields.items() ^ expected.items())
                path = preview.sources[0].path
                raise InvalidInputError(
                    f"{path}: field {name!r} is {preview.fields.get(name, 'absent')}, but "
                    f"{expected.get(name, 'absent')} in the rest of the table; give it a schema, "
                    "or use `cast` or `fields`"
                )


def _deal(
    loads: list[int], units: list[list[str]], previews: list[list[ImportSummary]]
) -> dict[int, list[str]]:
    """A source goes where any of it is; the others, largest first, to the emptiest shard."""
    owners = {}
    for number in sorted(range(len(units)), key=lambda number: -previews[number][0].steps):
        shard = _holder(previews[number])
        shard = loads.index(min(loads)) if shard is None else shard
        loads[shard] += previews[number][shard].steps
        owners[number] = shard
    dealt: dict[int, list[str]] = {}
    for number, unit in enumerate(units):
        dealt.setdefault(owners[number], []).extend(unit)
    return dealt


def _holder(by_shard: list[ImportSummary]) -> int | None:
    """The shard that has the most of sources that go together, if any has some."""
    lacking = [[0 if one.skipped else one.steps for one in shard.sources] for shard in by_shard]
    holder = lacking.index(min(lacking, key=sum))
    for shard, steps in enumerate(lacking):
        for source, here, there in zip(by_shard[0].sources, lacking[holder], steps, strict=False):
            if there < here:
                raise InvalidInputError(
                    f"{source.path}: shard {shard} has it, and shard {holder} has others that must "
                    "go with it; import them one at a time, or set `again`"
                )
    return holder if any(steps != lacking[holder] for steps in lacking) else None
