"""LeRobot's own training script, from a replaydb file and from the dataset that it holds."""

import json
import shutil
import subprocess
import sys

import lerobot_sets as sets
import pytest
import torch
from lerobot_sets import TOP, imported, source

pytest.importorskip("accelerate")
ACT = """
    --policy.type=act --policy.device=cpu --policy.push_to_hub=false
    --policy.pretrained_backbone_weights=null --policy.chunk_size=4 --policy.n_action_steps=4
    --policy.dim_model=16 --policy.dim_feedforward=16 --policy.n_heads=2
    --policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1
    --batch_size=3 --steps=3 --save_freq=2 --num_workers=0 --seed=1 --trackio.enable=false
""".split()


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """So that sums are taken in one order."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def run(monkeypatch):
    """In this process, which has LeRobot imported."""

    def run(*arguments, is_lerobots=False):
        from lerobot.scripts import lerobot_train

        from replaydb.lerobot import __main__ as launcher

        monkeypatch.setattr(sys, "argv", ["train", *arguments])
        # It would take over the handlers of this process.
        monkeypatch.setattr(lerobot_train, "init_logging", lambda *_, **__: None)
        (lerobot_train if is_lerobots else launcher).main()

    return run


def model(output, step=3):
    return output / f"checkpoints/{step:06}/pretrained_model"


def weights(output):
    """With the statistics that it normalises by."""
    return {file.name: file.read_bytes() for file in model(output).glob("*.safetensors")}


def test_act_learns_the_same_weights_and_resumes(tmp_path, run):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    given = [f"--dataset.root={source('h264')}", "--dataset.repo_id=local/test"]
    run(*ACT, *given, f"--output_dir={theirs}", is_lerobots=True)
    expected = weights(theirs)
    assert "model.safetensors" in expected

    launcher = [sys.executable, "-m", "replaydb.lerobot", *ACT, f"--output_dir={ours}"]
    done = subprocess.run(
        [*launcher, "--dataset.root=h264.replay"],
        cwd=imported("h264").parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [name for name, data in expected.items() if weights(ours)[name] != data] == []

    shutil.rmtree(model(ours).parent)
    run(f"--config_path={model(ours, 2)}/train_config.json", "--resume=true")
    assert [name for name, data in expected.items() if weights(ours)[name] != data] == []
    for output in (ours, theirs):
        shutil.rmtree(output)


def test_the_launchers_own_options_reach_the_dataset(db, tmp_path, run, monkeypatch):
    from lerobot.datasets import make_dataset

    from replaydb.lerobot import __main__ as launcher

    sets.record(db.table("robot"))
    db.commit()
    configs = []
    monkeypatch.setattr(launcher, "train", configs.append)
    own = ["table=robot", "fps=5", "resize=24x32", "cache_bytes=1e8"]
    run(*ACT, "--dataset.root", str(db.path), *(f"--replaydb.{option}" for option in own))
    dataset = make_dataset(configs[0])
    assert (dataset.fps, len(dataset), dataset[0][TOP].shape) == (5, 19, (3, 24, 32))
    assert json.loads(configs[0].dataset.storage_options["cache_bytes"]) == 10**8
    with pytest.raises(SystemExit, match="already has its table"):
        run(*ACT, f"--dataset.root={dataset.root}", "--replaydb.fps=6")


def test_the_launcher_refuses_what_it_cannot_do(tmp_path, run):
    for arguments, message in [
        ([f"--dataset.root={tmp_path}/absent.replay"], "does not exist"),
        ([f"--dataset.root={source('h264')}"], "replaydb import"),
        ([f"--dataset.root={imported('h264')}", "--max_eval_samples=1"], "eval_split"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(*ACT, f"--output_dir={tmp_path}/out", *arguments)
    assert not list(tmp_path.iterdir())
