"""HDF5's links, virtual arrays and raw files, against what h5py reads."""

import h5py
import numpy as np
import pytest
from expected import assert_mentions, by_python, contents, either_interface, imported, refusal

import replaydb

ROWS = 12


def flat():
    return {
        "observations": np.arange(3.0 * ROWS).reshape(ROWS, 3),
        "actions": np.arange(ROWS),
        "rewards": np.ones(ROWS),
        "terminals": np.zeros(ROWS, bool),
        "timeouts": np.arange(ROWS) % 3 == 2,
    }


def write(path, members):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(members)
    return path


def write_virtual(path, sources):
    """Its observations are those of `sources`, end to end."""
    layout, rows = h5py.VirtualLayout((ROWS, 3), "f8"), ROWS // len(sources)
    for number, name in enumerate(sources):
        layout[number * rows : (number + 1) * rows] = h5py.VirtualSource(name, "part", (rows, 3))
    with h5py.File(write(path, flat()), "a") as file:
        del file["observations"]
        file.create_virtual_dataset("observations", layout)
    return path


def assert_reads_as_h5py(cli, path):
    episodes, steps = contents(cli)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(steps["observation"], file["observations"])
        np.testing.assert_array_equal(steps["truncated"], file["timeouts"])
    assert len(episodes) == 4 and steps["observation"].any()


@pytest.mark.parametrize("link", ["hard", "soft", "relative", "external", "chain"])
def test_an_array_may_be_a_link(cli, link):
    path, arrays = cli.folder / "source/main.hdf5", flat()
    timeouts = arrays.pop("timeouts")
    write(path.with_name("other.bin"), {"a/ends": timeouts, "b": h5py.SoftLink("/a")})
    with h5py.File(write(path, arrays | {"metadata/ends": timeouts}), "a") as file:
        file["metadata/root"] = h5py.SoftLink("/")
        file["metadata/other"] = h5py.ExternalLink("other.bin", "/")
        file["timeouts"] = {
            "hard": file["metadata/ends"],
            "soft": h5py.SoftLink("/metadata/ends"),
            "relative": h5py.SoftLink("./metadata/root/metadata/ends"),
            "external": h5py.ExternalLink("other.bin", "a/ends"),
            "chain": h5py.SoftLink("/metadata/other/b/ends"),
        }[link]
    cli.run("import", path)
    assert_reads_as_h5py(cli, path)


def test_an_episode_may_be_a_link(cli):
    def demo(group, number):
        return {f"{group}/{key}": np.full((3, 2), number) for key in ["obs/state", "actions"]}

    path = write(cli.folder / "source/main.hdf5", demo("data/demo_0", 0) | demo("spare", 1))
    with h5py.File(path, "a") as file:
        file["data/demo_1"] = h5py.SoftLink("/spare")
        file["data/demo_2"] = file["data/demo_0"]
        # More files than are kept open.
        for number in range(3, 24):
            with h5py.File(write(path.parent / f"parts/{number}", demo("e", number)), "a") as part:
                part["e"].attrs["seed"] = number
            file[f"data/demo_{number}"] = h5py.ExternalLink(f"parts/{number}", "e")
    cli.run("import", path)
    episodes, steps = contents(cli)
    with h5py.File(path) as file:
        demos = [file[f"data/demo_{number}"] for number in range(len(file["data"]))]
        wanted = np.concatenate([demo["obs/state"] for demo in demos])
        assert [e.attributes.get("seed") for e in episodes] == [d.attrs.get("seed") for d in demos]
    np.testing.assert_array_equal(steps["observation/state"], wanted)


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        (h5py.SoftLink("/nowhere"), "nowhere"),
        (h5py.SoftLink("/timeouts"), "circle"),
        (h5py.ExternalLink("gone.hdf5", "ends"), "gone.hdf5.*missing"),
        (h5py.ExternalLink("other.hdf5", "nowhere"), "nowhere.*other.hdf5"),
    ],
)
def test_a_dangling_link_is_refused(cli, link, cause):
    write(cli.folder / "other.hdf5", flat())
    path = write(cli.folder / "main.hdf5", flat() | {"timeouts": link})
    assert_mentions(refusal(cli, path), "main.hdf5", "timeouts", cause)


@pytest.mark.parametrize("is_circle", [True, False])
def test_groups_without_end_are_refused(cli, is_circle):
    with h5py.File(path := write(cli.folder / "main.hdf5", flat()), "a") as file:
        first = group = file.create_group("infos")
        for _ in range(1 if is_circle else 40):
            group["b"] = first if is_circle else group.create_group("a")
            group = group["b"]
    assert_mentions(refusal(cli, path), "infos", "circle")


@either_interface
@pytest.mark.parametrize("way", ["relative", "absolute", "symlink", "virtual", "raw"])
def test_a_file_outside_the_folder_is_read_only_by_request(cli, load, way):
    path, values = cli.folder / "source/main.hdf5", flat()["observations"] + 1
    outside = write(cli.folder / "private.hdf5", {"part": values})
    name = {"relative": "../private.hdf5", "symlink": "alias"}.get(way, str(outside))
    write(path, flat() | {"observations": h5py.ExternalLink(name, "part")})
    path.with_name("alias").symlink_to(outside)
    if way == "virtual":
        write_virtual(path, [name])
    if way == "raw":
        outside.write_bytes(values.tobytes())
        with h5py.File(path, "a") as file:
            del file["observations"]
            file.create_dataset("observations", values.shape, "f8", external=name)
    assert_mentions(refusal(cli, path), "observations", "private.hdf5", "--follow-links")
    load(cli, path, follow_links=True)
    assert_reads_as_h5py(cli, path)


def test_a_virtual_array_needs_all_of_its_sources(cli):
    names = ["a.hdf5", "b.hdf5"]
    path = write_virtual(cli.folder / "source/main.hdf5", names)
    halves = np.split(flat()["observations"], 2)
    write(path.with_name(names[0]), {"part": halves[0]})
    assert_mentions(refusal(cli, path), "observations", "b.hdf5.*missing")
    write(path.with_name(names[1]), {"another": halves[1]})
    with pytest.raises(replaydb.Error, match=r"part.*b\.hdf5"):
        by_python(cli, path)
    write(path.with_name(names[1]), {"part": halves[1]})
    cli.run("import", path)
    assert_reads_as_h5py(cli, path)

    # A change in a linked file is a change of the source.
    assert imported(cli, path)["skipped"]
    write(path.with_name(names[1]), {"part": -halves[1]})
    assert imported(cli, path)["episodes"] == 2
