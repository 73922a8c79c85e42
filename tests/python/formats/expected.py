"""What a table must hold after an import, and after one that was refused."""

import io
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

import replaydb

FIXTURES = ROOT / "tests" / "fixtures" / "datasets"


@dataclass(frozen=True)
class Episode:
    """A field with one row more than `length` has a final value."""

    length: int
    end: str
    fields: dict
    attributes: dict = field(default_factory=dict)

    def batch(self):
        is_last = np.arange(self.length) == self.length - 1
        batch = {flag: is_last & (self.end == flag) for flag in ("terminated", "truncated")}
        for name, values in self.fields.items():
            batch[name] = values[: self.length]
            if len(values) > self.length:
                batch[f"next_{name}"] = values[1:]
        return batch

    def without(self, *names):
        return replace(self, fields={k: v for k, v in self.fields.items() if k not in names})

    def having(self, fields):
        return replace(self, fields=self.fields | fields)

    def between(self, start, stop, end):
        fields = {k: v[start : stop + len(v) - self.length] for k, v in self.fields.items()}
        return replace(self, length=stop - start, end=end, fields=fields)


def ending(terminated):
    return "terminated" if terminated else "truncated"


def joined(episodes, name):
    return np.concatenate([episode.batch()[name] for episode in episodes])


def pixels(images):
    return np.stack([np.asarray(Image.open(io.BytesIO(image))) for image in images])


def encoded(frame, format, **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, format, **options)
    return file.getvalue()


@contextmanager
def opened(cli):
    with replaydb.open(cli.db, readonly=True) as db:
        yield db.table()


def assert_holds(cli, episodes, lossy=None):
    """`lossy` gives some fields the mean error that each of their frames may have."""
    with opened(cli) as table:
        found = table.episodes()
        np.testing.assert_equal(
            [(e.length, e.end) for e in found], [(e.length, e.end) for e in episodes]
        )
        for number, (entry, episode) in enumerate(zip(found, episodes, strict=True)):
            attributes = {name: entry.attributes.get(name) for name in episode.attributes}
            np.testing.assert_equal(attributes, episode.attributes)
            batch, wanted = table.episode(entry.id), episode.batch()
            assert set(batch) == set(wanted), f"these fields differ: {set(batch) ^ set(wanted)}"
            for name, values in wanted.items():
                stored, place = batch[name], f"{name} in episode {number}"
                if name in ("reward", "discount"):
                    # Shape [1] and a scalar are the same to a table.
                    stored, values = stored.reshape(-1), values.reshape(-1)
                assert_values(stored, values, place, (lossy or {}).get(name))


def assert_values(found, wanted, place, error=None):
    if isinstance(found, replaydb.Ragged):
        for row, (own, given) in enumerate(zip(found, wanted, strict=True)):
            assert_values(own, given, f"{place}, row {row}")
    elif error is None:
        np.testing.assert_array_equal(found, wanted, err_msg=place, strict=True)
    else:
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), place
        errors = np.abs(found.astype(int) - wanted).reshape(len(found), -1).mean(1)
        np.testing.assert_array_less(errors, error, err_msg=place)


def assert_mentions(text, *patterns):
    text = text if isinstance(text, str) else "\n".join(text)
    for pattern in patterns:
        assert re.search(pattern, text, re.IGNORECASE), f"{pattern!r} is not in {text!r}"


def refusal(cli, *arguments):
    """The message, less the folder, which is named after the test."""
    return cli.error("import", *arguments).replace(str(cli.folder), "")


def all_steps(table):
    """In a form that NumPy can compare."""
    batch = table.get(table.ids())
    return {k: list(v) if isinstance(v, replaydb.Ragged) else v for k, v in batch.items()}


def contents(cli):
    with opened(cli) as table:
        return table.episodes(), all_steps(table)


@contextmanager
def refused(cli, source, *patterns):
    """Imports `source`, and again once the body has damaged it."""
    cli.run("import", source)
    before = contents(cli)
    yield
    assert_mentions(refusal(cli, source, "--again"), *patterns)
    np.testing.assert_equal(contents(cli), before)


def cut_off(path, share=0.7):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def overwrite(file, name, change):
    """Replaces an HDF5 array by `change` of it."""
    values = change(file[name][()])
    del file[name]
    file[name] = values


def copy_of(cli, fixture):
    return shutil.copytree(FIXTURES / fixture, cli.folder / fixture)


def imported(cli, *arguments):
    """The summary of the only source."""
    [source] = cli.json("import", *arguments)["sources"]
    return source


def by_command(cli, *sources, **options):
    arguments = []
    for keyword, value in options.items():
        flag = "--" + keyword.replace("_", "-")
        if isinstance(value, dict):
            arguments += [word for pair in value.items() for word in (flag, "=".join(pair))]
        elif isinstance(value, list):
            arguments += [flag, ",".join(value)]
        elif value is False:
            arguments += [flag.replace("--", "--no-")]
        else:
            arguments += [flag] if value is True else [flag, value]
    cli.run("import", *sources, *arguments)


def by_python(cli, *sources, **options):
    with replaydb.open(cli.db) as db:
        db.table().import_dataset(*sources, **options)


either_interface = pytest.mark.parametrize("load", [by_command, by_python])
