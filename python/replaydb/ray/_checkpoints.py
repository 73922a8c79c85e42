"""Checkpoints of all shards or none.

Each shard stores one as "<serial><kind> <name>". A serial is not used again while any shard has it,
so a checkpoint is whole exactly if every shard has its stored name. What to rewind is each shard's
own decision, and the initial checkpoint is each shard's own too.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from .._errors import InvalidInputError, NotFoundError
from .._records import Checkpoint
from ._link import Link
from ._shard import OWN_PREFIX

# The kinds. Files of format 1 have none, and their initial checkpoint has only a serial.
_KEPT, _ROTATED, _ASIDE = "+", "~", "="
_STORED_NAME = re.compile(r"([0-9]+)([+~=]?)(?: (.+))?", re.DOTALL)
_INITIAL, _SET_ASIDE = "initial", "set-aside"


class _Stored(NamedTuple):
    serial: int
    kind: str
    name: str
    text: str

    @staticmethod
    def new(serial: int, kind: str, name: str) -> "_Stored":
        return _Stored(serial, kind, name, f"{serial}{kind} {name}")

    @staticmethod
    def parse(text: str) -> "_Stored | None":
        if text == _INITIAL:
            return _Stored(-1, "", text, text)
        if parts := _STORED_NAME.fullmatch(text):
            return _Stored(int(parts[1]), parts[2], parts[3] or _INITIAL, text)
        return None

    @property
    def is_initial(self) -> bool:
        return " " not in self.text


class Checkpoints:
    """What the shards have at the moment when it is made."""

    def __init__(self, link: Link) -> None:
        self._link = link
        answers = link.ask_all("checkpoints")
        held: list[dict[str, Checkpoint]] = [{c.name: c for c in listed} for listed, _ in answers]
        self._first_shard = held[0]
        self._stored = sorted(filter(None, map(_Stored.parse, set().union(*held))))
        self._whole = [one for one in self._stored if all(one.text in shard for shard in held)]
        self._listed = sorted({one.name: one for one in self._whole}.values())
        self._points = {point for _, point in answers}

    def listed(self) -> list[Checkpoint]:
        return [replace(self._first_shard[one.text], name=one.name) for one in self._listed]

    def create(self, name: str, state: bytes, keep_last: int | None) -> None:
        new = self._next(_KEPT if keep_last is None else _ROTATED, name)
        # Whether the run goes on from a checkpoint depends on whether it has a state.
        states = [state] + [state[:1]] * (len(self._link) - 1)
        self._link.call(
            "on_database", {n: ("checkpoint", new.text, one) for n, one in enumerate(states)}
        )
        spent = [one for one in self._whole if one.name == name or one not in self._listed]
        if keep_last is not None:
            others = [one for one in self._listed if one.name != name]
            rotated = [one for one in others if one.kind == _ROTATED or one.is_initial] + [new]
            point = None if state else Checkpoints(self._link)._resume_point()
            spent += [one for one in rotated[:-keep_last] if one != point]
        self._delete(spent + self._half_made())

    def delete(self, name: str) -> None:
        self._find(name)
        # Oldest first, so that one that was replaced never comes back in its place.
        self._delete(one for one in self._stored if one.name == name)

    def restore(self, name: str | None, tables: tuple[str, ...] | None, keep_open: bool) -> bytes:
        arguments = (self._find(name).text, None if tables is None else list(tables), keep_open)
        replies = self._link.call("restore", dict.fromkeys(range(len(self._link)), arguments))
        self._link.note_restore(replies, is_whole=tables is None)
        return bytes(replies[0].value)

    def resume(self, keep_open: bool) -> tuple[bytes | None, list[str]]:
        """The trainer's bytes, or `None` on a first run, and what to warn of."""
        point = self._resume_point()
        if point is None:
            self._begin_run()
            return None, []
        # A shard that sets steps aside does so by itself, which would not make a whole checkpoint.
        aside = None if point.kind else self._set_aside()
        calls = dict.fromkeys(range(len(self._link)), (point.text, keep_open))
        replies = self._link.call("resume", calls)
        notices = [
            f"shard {shard}: " + notice.replace(f'"{point.text}"', f'"{point.name}"')
            for shard, reply in replies.items()
            for notice in reply.value.notices
            if f'table "{OWN_PREFIX}' not in notice
        ]
        self._link.note_restore(replies, is_whole=not notices)
        if aside and any(reply.value.has_set_aside for reply in replies.values()):
            notices.append(
                "the steps written after the run's last checkpoint are kept as the checkpoint "
                f'"{aside.name}"; restore it to have them back, or delete it to free their space'
            )
        elif aside:
            self._delete([aside])
        if point.is_initial and point.text != _INITIAL:
            # The shards do not know it for an initial one, which a clean close has to delete.
            self._delete([point])
            self._begin_run()
        return None if point.is_initial else replies[0].value.state, notices

    def _resume_point(self) -> _Stored | None:
        """Shards disagree after an interrupted call, or a restore of one file by the command."""
        trainers = [one for one in self._whole if one.kind != _ASIDE]
        if points := [one for one in trainers if one.text in self._points]:
            return points[0]
        if self._points <= {None, _INITIAL}:
            return None
        with_state = [one for one in trainers if self._first_shard[one.text].state_bytes]
        return max(with_state or trainers, default=None)

    def _begin_run(self) -> None:
        self._delete(self._half_made())
        self._link.ask_all("begin_run")

    def _set_aside(self) -> _Stored:
        taken = {one.name for one in self._stored}
        names = (_SET_ASIDE if n == 1 else f"{_SET_ASIDE}-{n}" for n in count(1))
        aside = self._next(_ASIDE, next(name for name in names if name not in taken))
        self._link.ask_all("on_database", "_checkpoint_outside_run", aside.text, b"")
        return aside

    def _half_made(self) -> list[_Stored]:
        """One without a kind may be the command's, of one shard's file."""
        partial = [one for one in self._stored if one not in self._whole]
        return [one for one in partial if one.kind or one.text in self._points & {_INITIAL}]

    def _next(self, kind: str, name: str) -> _Stored:
        return _Stored.new(self._stored[-1].serial + 1 if self._stored else 0, kind, name)

    def _delete(self, spent: Iterable[_Stored]) -> None:
        for one in spent:
            self._link.ask_all("delete_checkpoint", one.text)

    def _find(self, name: str | None) -> _Stored:
        if found := [one for one in self._listed if name in (None, one.name)]:
            return max(found, key=lambda one: (one.kind != _ASIDE, one))
        if name is None:
            raise NotFoundError("there are no checkpoints that every shard has")
        names = [one.name for one in self._listed]
        raise NotFoundError(f"there is no checkpoint {name!r} that every shard has, only {names}")


def check_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"a checkpoint's name must be text that is not empty, not {name!r}")
    return name
