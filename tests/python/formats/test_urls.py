"""Sources on the hub and on web servers: what is imported, what is fetched, and who learns what."""

# ruff: noqa: F401, F811

import base64
import filecmp
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from expected import FIXTURES, assert_mentions, by_command, either_interface, imported
from fetched import HUB, assert_as_local, leftovers, steps, write
from stand_ins import TOKEN, Reply, Site, certificate, hub, nothing_but_loopback, serve, served

import replaydb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fixture(served, name):
    return shutil.copytree(FIXTURES / name, served / name)


def test_the_hubs_own_library_reads_the_stand_in(hub, served, tmp_path):
    source = fixture(served, "lerobot-v3")
    script = f"""
import huggingface_hub as hub
hub.snapshot_download("lab/demos", repo_type="dataset", revision="refs/pr/7", local_dir="copy")
assert len(hub.HfFileSystem().find("{HUB}@v2.1/lerobot-v3/meta")) == 4
"""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env=os.environ | quiet)
    names = [path.relative_to(source) for path in source.rglob("*.*") if path.is_file()]
    assert filecmp.cmpfiles(source, tmp_path / "copy/lerobot-v3", names, shallow=False)[0] == names


@pytest.mark.parametrize(
    "path",
    [
        "lerobot-v2",
        "lerobot-v3/meta/info.json",
        "rlds-robot",
        "rlds-control/1.0.0/seeded-eval.tfrecord-00001-of-00002",
        "dopamine/run",
        "dopamine/run/add_count_ckpt.1.gz",
        "d3rlpy-2/vectors.h5",
    ],
)
def test_a_dataset_on_the_hub_gives_what_its_files_do(cli, hub, served, path):
    fixture(served, path.split("/")[0])
    cli.run("import", f"{HUB}/{path}")
    assert_as_local(cli, served / path)
    asked = [request.path for request in hub.requests if "/revision/" not in request.path]
    assert all(f"/{hub.commit}" in path for path in asked)
    assert hub.storage.requests
    assert not any("authorization" in request.headers for request in hub.storage.requests)


@pytest.mark.parametrize("kind", ["minari", "parquet", "csv", "zarr", "linked", "database"])
def test_every_container_is_read_from_a_url(cli, hub, served, datasets, kind):
    path, arrays = served / "a b#%" / f"steps.{kind}", steps(300, width=4)
    path.parent.mkdir()
    if kind == "zarr":
        group = zarr.open_group(path, mode="w")
        group["data/state"], group["data/action"] = arrays["observations"], arrays["rewards"]
        group["meta/episode_ends"] = np.array([100, 300])
    elif kind == "csv":
        path.write_text("obs,action,reward,done\n" + "1,0,0.5,0\n2,1,0.5,1\n" * 20_000)
    elif kind == "linked":
        path = write(path.with_suffix(".h5"), arrays | {"actions": h5py.ExternalLink("rest", "a")})
        write(path.with_name("rest"), {"a": arrays["actions"]})
    else:
        with replaydb.open(path if kind == "database" else cli.folder / "own.replay") as db:
            db.table().import_dataset(datasets / "cartpole.hdf5")
            if kind != "database":
                db.table().export(path, format=kind)
    cli.run("import", f"{HUB}/{path.relative_to(served)}")
    assert_as_local(cli, path)


def test_summaries_and_errors_show_the_url(cli, hub, served, db):
    fixture(served, "lerobot-v3")
    url = f"{HUB}@refs/pr/7/lerobot-v3"
    [source] = db.table().import_dataset(url).sources
    assert (source.path, source.format) == (url, "lerobot")
    assert hub.requests[0].path.endswith("/revision/refs%2Fpr%2F7")
    with pytest.raises(replaydb.InvalidInputError) as refusal:
        db.table().import_dataset(f"{url}/data/chunk-000/file-000.parquet")
    assert f"it is a part of the dataset {url};" in str(refusal.value)
    hub.storage.requests.clear()
    # As a browser shows it, and at a later commit with the same files.
    hub.commit = "2" * 40
    [source] = db.table().import_dataset(f"{hub.url}/datasets/lab/demos/tree/main").sources
    assert (source.path, source.skipped) == (f"{HUB}@main/lerobot-v3", True)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"{HUB}@v9", f"{HUB}@v9: there is nothing.*RevisionNotFound"),
        (f"{HUB}/absent", f"{HUB}/absent: there is no file or folder"),
        ("hf://datasets/lab/other", "lab/other: .*401.*HF_TOKEN"),
        ("hf://lab/demos", r"hf://datasets/OWNER/NAME\[@REVISION\]"),
        (f"{HUB}/a/../b", r"level that is empty, \. or \.\."),
        (f"{HUB}?token=Secret", "takes no user, port or query"),
        ("s3://key:Secret@demos/a", "takes no user, port or query"),
        ("ftp://me:Secret@127.0.0.1/a", "ftp:// cannot be read"),
        ("https://me:Secret@127.0.0.1:port/a", "malformed: invalid port"),
    ],
)
def test_a_wrong_url_is_explained_and_leaves_nothing(cli, hub, url, message):
    error = cli.error("import", url)
    assert_mentions(error, message)
    assert "Secret" not in error and not cli.db.exists() and not leftovers(cli)


def test_the_token_of_a_login_is_used_and_offline_is_obeyed(cli, hub, served, monkeypatch):
    write(served / "a.npz", steps(100))
    monkeypatch.delenv("HF_TOKEN")
    assert "401" in cli.error("import", HUB)
    (cli.folder / "home/.cache/huggingface").mkdir(parents=True)
    (cli.folder / "home/.cache/huggingface/token").write_text(f"{TOKEN}\n")
    assert imported(cli, HUB)["steps"] == 100
    assert TOKEN.encode() not in cli.db.read_bytes()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in cli.error("import", HUB)


def test_a_next_page_elsewhere_gets_no_token_and_no_name_leaves_the_mirror(cli, hub, served):
    write(served / "a.npz", steps(100))
    stray = '[{"type": "file", "oid": "0", "size": 1, "path": "../../../stray"}]'
    (served / ".page").write_text(stray)

    def add_page(request, reply):
        if "/tree/" in request.path:
            reply.headers["Link"] = f'<{hub.storage.url}/.page>; rel="next"'

    hub.meddle = add_page
    cli.run("import", HUB)
    assert hub.storage.requests[0].key == ".page"
    assert "authorization" not in hub.storage.requests[0].headers and not leftovers(cli)


def test_only_the_chosen_episodes_and_cameras_are_fetched(cli, hub, served):
    source = fixture(served, "lerobot-v2")
    cli.run("import", f"{HUB}/lerobot-v2", "--max-episodes", 2)
    assert_as_local(cli, source, max_episodes=2)
    names = {key.rsplit("/")[-1] for key in hub.storage.fetched()}
    assert names == {f"episode_00000{n}.{kind}" for n in "01" for kind in ["mp4", "parquet"]}
    hub.storage.requests.clear()
    cli.run("import", f"{HUB}/lerobot-v2", "--fields", "action", "--table", "other")
    assert {key.rsplit(".")[-1] for key in hub.fetched()} == {"json", "jsonl", "parquet"}


def test_only_the_shards_of_the_split_and_the_limit_are_fetched(cli, hub, served):
    source = fixture(served, "rlds-control")
    cli.run("import", HUB, "--split", "train", "--max-episodes", 2)
    assert_as_local(cli, source, split="train", max_episodes=2)
    assert list(hub.storage.fetched()) == [
        "rlds-control/1.0.0/seeded-train.tfrecord-00000-of-00002"
    ]


@pytest.mark.parametrize("ending", ["npz", "hdf5"])
def test_only_the_files_that_the_limit_needs_are_fetched(cli, hub, served, ending):
    for number in range(12):
        write(served / f"episode_{number}.{ending}", steps(100, number))
    cli.run("import", HUB, "--max-episodes", 3)
    assert_as_local(cli, served, max_episodes=3)
    assert set(hub.fetched()) == {f"episode_{number}.{ending}" for number in range(3)}


@pytest.mark.parametrize("ending", ["npz", "parquet"])
def test_only_the_chosen_arrays_of_a_file_are_fetched(cli, hub, served, ending):
    path, arrays = served / f"steps.{ending}", steps(8000)
    if ending == "npz":
        write(path, arrays)
    else:
        frames = pa.FixedSizeListArray.from_arrays(arrays["observations"].ravel(), 1024)
        pq.write_table(pa.table(arrays | {"observations": frames}), path)
    cli.run("import", f"{HUB}/{path.name}", "--fields", "action,reward")
    assert_as_local(cli, path, fields="action,reward")
    assert hub.fetched()[path.name] < path.stat().st_size / 10


@either_interface
def test_a_password_and_a_signature_stay_with_their_host(cli, serve, served, monkeypatch, load):
    path, files = write(served / "steps.npz", steps(500)), certificate(cli.folder)
    front, back = serve(Site, files), serve(Site, files)
    front.meddle = lambda request, reply: Reply(307, {"Location": f"{back.url}/steps.npz"})
    url = front.url.replace("//", "//me:Secret%2F@") + "/steps.npz?Signature=Secret"
    error = cli.error("import", url)
    assert f"{front.url}/steps.npz: cannot connect: invalid peer certificate" in error
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    load(cli, url)
    assert_as_local(cli, path)
    basic = "Basic " + base64.b64encode(b"me:Secret/").decode()
    assert {request.headers["authorization"] for request in front.requests} == {basic}
    assert "Secret" not in repr(back.requests) and basic not in repr(back.requests)
    again = cli.run("import", url, "--json")
    assert "skipped" in again.stderr and "Secret" not in error + again.stdout + again.stderr
    assert b"Secret" not in cli.db.read_bytes()

    plain = serve()
    front.meddle = lambda request, reply: Reply(302, {"Location": f"{plain.url}/steps.npz"})
    assert "not encrypted" in cli.error("import", url) and not plain.requests


@pytest.mark.parametrize("lacking", ["has_ranges", "has_tags"])
def test_a_simple_server_is_read_and_its_changes_are_seen(cli, serve, served, lacking):
    site, path = serve(), write(served / "steps.hdf5", steps(300))
    setattr(site, lacking, False)
    by_command(cli, f"{site.url}/steps.hdf5")
    assert_as_local(cli, path)
    assert site.fetched()["steps.hdf5"] <= path.stat().st_size + 1
    assert imported(cli, f"{site.url}/steps.hdf5")["skipped"]
    write(path, steps(300, seed=1))
    assert imported(cli, f"{site.url}/steps.hdf5")["steps"] == 300


def test_urls_that_differ_in_their_queries_are_different_files(cli, serve, served):
    site, paths = serve(), [write(served / f"{n}.npz", steps(100, n)) for n in range(2)]
    site.version = lambda key: "same"
    site.answer = lambda request: site.file(request, request.query["id"])
    assert cli.json("import", *(f"{site.url}/get?id={path.name}" for path in paths))["steps"] == 200
