"""Sources in buckets: on a real S3 server, and on a stand-in for what that cannot show."""

# ruff: noqa: F401, F811

import base64
import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
from conftest import TARGET
from expected import FIXTURES, assert_mentions, either_interface, imported
from fetched import assert_as_local, steps, write
from pyarrow import fs
from stand_ins import Bucket, Reply, certificate, nothing_but_loopback, serve, served

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEY, SECRET = "tester", "SecretKey"
IDENTITIES = [
    {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
    {"name": "anonymous", "actions": ["Read:public", "List:public", "Read:unlisted"]},
]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """The endpoint of SeaweedFS, and Amazon's own client for it."""
    program = shutil.which("weed") or shutil.which("weed", path=TARGET / "seaweedfs/bin")
    assert program, "scripts/test installs SeaweedFS"
    folder = tmp_path_factory.mktemp("seaweed")
    (folder / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    names = [
        f"{part}.port{kind}"
        for part in ["s3", "master", "volume", "filer"]
        for kind in ["", ".grpc"]
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    line = "server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=. -s3"
    line += " -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3 -filer.localSocket=filer"
    line += " -master.volumeSizeLimitMB=64 -volume.max=64 -volume.minFreeSpace=0"
    line += " -master.raftHashicorp -master.electionTimeout=100ms -master.heartbeatInterval=50ms"
    words = [program, *line.split(), *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(words, cwd=folder, stdout=log, stderr=log, env={"HOME": folder}) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.05)
            assert server.poll() is None, (folder / "log").read_text()
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
                client = fs.S3FileSystem(
                    access_key=KEY,
                    secret_key=SECRET,
                    endpoint_override=endpoint,
                    region="us-east-1",
                    allow_bucket_creation=True,
                    request_timeout=120,
                )
            # A new server keeps its first upload waiting, and fails any others meanwhile.
            client.create_dir("private")
            with client.open_output_stream("private/first") as first:
                first.write(b"first")
            yield endpoint, client
        finally:
            server.kill()


def give_keys(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.delenv("AWS_SKIP_SIGNATURE")


@pytest.fixture
def upload(seaweed, monkeypatch):
    """It also makes the empty entries by which some clients mark folders."""
    endpoint, client = seaweed
    give_keys(monkeypatch, endpoint)

    def upload(path, key):
        client.create_dir(key.rsplit("/", 1)[0])
        fs.copy_files(str(path), key, destination_filesystem=client)
        return f"s3://{key}"

    return upload


@either_interface
def test_a_folder_on_s3_gives_what_its_files_do(cli, upload, load):
    url = upload(FIXTURES / "lerobot-v3", f"private/{load.__name__} +é/lerobot-v3")
    load(cli, url)
    assert_as_local(cli, FIXTURES / "lerobot-v3")
    assert imported(cli, f"{url}/")["skipped"]


def test_a_file_on_s3_is_read_in_pieces_and_known_by_its_version(cli, upload):
    path = write(cli.folder / "steps.npz", steps(12_000))
    url = upload(path, "private/steps.npz")
    assert imported(cli, url)["path"] == url
    assert_as_local(cli, path)
    upload(write(path, steps(12_000, seed=1)), "private/steps.npz")
    assert imported(cli, url)["steps"] == 12_000


def test_s3_takes_a_profile_or_no_signature_and_explains_refusals(cli, upload, monkeypatch):
    path = write(cli.folder / "own/a.npz", steps(100))
    for bucket in ["private", "public", "unlisted"]:
        upload(path, f"{bucket}/own/a.npz")
    assert "no file or folder" in cli.error("import", "s3://private/ow")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SecretThatIsWrong")
    error = cli.error("import", "s3://private/own")
    assert_mentions(error, "s3://private/own: .*403.*SignatureDoesNotMatch.*AWS_ACCESS_KEY_ID")
    assert "SecretThat" not in error

    (cli.folder / "home/.aws").mkdir()
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (cli.folder / "home/.aws/credentials").write_text(f"[lab]\n{keys}[default]\n{keys[:-2]}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert imported(cli, "s3://private/own")["steps"] == 100

    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert "AccessDenied" in cli.error("import", "s3://private/own")
    for url in ["s3://public", "s3://unlisted/own/a.npz"]:
        assert imported(cli, url, "--again")["steps"] == 100


def test_s3_finds_the_region_and_keeps_its_session_token(cli, serve, served, monkeypatch):
    bucket, elsewhere, path = serve(Bucket), serve(Bucket), write(served / "a.npz", steps(100))
    give_keys(monkeypatch, bucket.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "SecretSession")
    slow_downs = [Reply(503, {}, b"<Error><Code>SlowDown</Code></Error>")]

    def meddle(request, reply):
        if "/eu-west-3/s3/" not in request.headers["authorization"]:
            return Reply(301, {"x-amz-bucket-region": "eu-west-3"})
        if request.key:
            return Reply(307, {"Location": elsewhere.url + request.path})
        return slow_downs.pop() if slow_downs else None

    bucket.meddle = meddle
    cli.run("import", "s3://demos")
    assert_as_local(cli, path)
    assert "SecretSession" in repr(bucket.requests[-1]) and elsewhere.requests
    assert "Secret" not in repr(elsewhere.requests) and KEY not in repr(elsewhere.requests)
    bucket.meddle = lambda request, reply: Reply(403, {}, f"<Error>{request}</Error>".encode())
    assert "Secret" not in cli.error("import", "s3://demos")


def test_google_is_read_with_a_service_account_or_without_signing(cli, serve, served, monkeypatch):
    bucket, source = serve(Bucket), shutil.copytree(FIXTURES / "rlds-control", served / "control")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url.removeprefix("http://"))
    cli.run("import", "gs://demos/control", "--split", "all")
    assert_as_local(cli, source, split="all")
    assert not any("authorization" in request.headers for request in bucket.requests)
    assert "NoSuchBucket" in cli.error("import", "gs://other")

    account = {"type": "service_account", "client_email": "me@lab", "private_key_id": "1"}
    account["private_key"] = certificate(cli.folder)[1].read_text()
    (cli.folder / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(cli.folder / "account.json"))
    monkeypatch.delenv("GOOGLE_SKIP_SIGNATURE")
    assert imported(cli, "gs://demos/control", "--again")["episodes"] == 5
    claims = bucket.requests[-1].headers["authorization"].split(".")[1]
    assert json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"] == "me@lab"


def test_a_file_that_changes_after_it_was_listed_is_refused(cli, serve, served, monkeypatch):
    bucket, path = serve(Bucket), write(served / "a.npz", steps(100))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
    other = write(cli.folder / "a.npz", steps(100, seed=1))
    bucket.meddle = lambda request, reply: None if request.key else other.replace(path) and None
    assert "gs://demos/a.npz: it changed during the import" in cli.error("import", "gs://demos")
