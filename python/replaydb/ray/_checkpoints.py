"""Checkpoints of all shards or none.

Each shard stores one as "<serial> <name>", and the initial one as "<serial>". A serial is not used
again while any shard has it, so a checkpoint is whole exactly if every shard has its stored name.
"""

import re
from dataclasses import replace

from .._errors import InvalidInputError, NotFoundError
from .._records import Checkpoint
from ._link import Link

_STORED_NAME = re.compile(r"([0-9]+)(?: (.+))?", re.DOTALL)
_INITIAL = "initial"


def _serial(stored: str) -> int:
    return int(stored.partition(" ")[0])


def _name(stored: str) -> str:
    return stored.partition(" ")[2] or _INITIAL


class Checkpoints:
    """What the shards have at the moment when it is made."""

    def __init__(self, link: Link) -> None:
        self._link = link
        held: list[dict[str, Checkpoint]] = [
            {one.name: one for one in listed if _STORED_NAME.fullmatch(one.name)}
            for listed in link.ask_all("checkpoints")
        ]
        self._first_shard = held[0]
        self._stored = sorted({stored for shard in held for stored in shard}, key=_serial)
        whole = [stored for stored in self._stored if all(stored in shard for shard in held)]
        newest = {_name(stored): stored for stored in whole}
        self._listed = sorted(newest.values(), key=_serial)

    def listed(self) -> list[Checkpoint]:
        return [replace(self._first_shard[one], name=_name(one)) for one in self._listed]

    def create(self, name: str | None, state: bytes, keep_last: int | None) -> None:
        """Without a name, the initial checkpoint."""
        serial = _serial(self._stored[-1]) + 1 if self._stored else 0
        new = str(serial) if name is None else f"{serial} {name}"
        states = [state] + [b""] * (len(self._link) - 1)
        self._link.call(
            "on_database", {n: ("checkpoint", new, one) for n, one in enumerate(states)}
        )
        kept = [stored for stored in self._listed if _name(stored) != _name(new)] + [new]
        kept = kept[-keep_last:] if keep_last else kept
        for stored in self._stored:
            if stored not in kept:
                self._link.ask_all("delete_checkpoint", stored)

    def delete(self, name: str) -> None:
        self._find(name)
        # Oldest first, so that one that was replaced never comes back in its place.
        for stored in self._stored:
            if _name(stored) == name:
                self._link.ask_all("delete_checkpoint", stored)

    def restore(
        self, name: str | None, tables: tuple[str, ...] | None, keep_open: bool
    ) -> bytes | None:
        """The trainer's bytes, or `None` for the initial checkpoint."""
        stored = self._find(name)
        arguments = (stored, None if tables is None else list(tables), keep_open)
        replies = self._link.call("restore", dict.fromkeys(range(len(self._link)), arguments))
        self._link.note_restore(replies, is_whole=tables is None)
        return replies[0].value if " " in stored else None

    def _find(self, name: str | None) -> str:
        if found := [stored for stored in self._listed if name in (None, _name(stored))]:
            return found[-1]
        if name is None:
            raise NotFoundError("there are no checkpoints that every shard has")
        names = [_name(stored) for stored in self._listed]
        raise NotFoundError(f"there is no checkpoint {name!r} that every shard has, only {names}")


def check_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"a checkpoint's name must be text that is not empty, not {name!r}")
    return name
