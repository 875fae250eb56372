"""What a remote costs: the time that a save blocks, the speed and memory of transfers, and an idle run's requests.

The S3 server runs on this machine, so it shares the cores with the transfer.
"""

import os
import runpy
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import obstore
import yaml

from benchmarks.measuring import BIN, CHECKOUT, ENVIRONMENT, Row, interleaved, plan_of, ratio_row, run, seconds, verdict
from stagewise.cli.projects import write_project
from stagewise.file_digests import file_digest
from stagewise.remote.connection import Remote
from stagewise.remote.file_transfers import download, upload
from stagewise.remote.manifests import Blob
from stagewise.store import atomic
from stagewise.store.folders import Store

GIB = 1 << 30
ROUNDS = 7
TIMED_SAVES = '''
import multiprocessing
import time
from pathlib import Path

import lightning.pytorch as pl


class Gaps(pl.Callback):
    """Notes the time between two steps, which is that of a save. A step takes 3 seconds."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step > 1:
            with Path("/proc/self/cwd/gaps").open("a") as file:
                print(time.perf_counter() - Gaps.ended[0], file=file)
        time.sleep(3)

    def on_train_batch_end(self, *_):
        Gaps.ended[0] = time.perf_counter()

    ended = multiprocessing.RawArray("d", 1)  # which is no state of the training
'''
WITH_PEAK = """
import atexit, sys
from stagewise.cli.main import app

atexit.register(lambda: print("peak", next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)))
app(sys.argv[1:])
"""


def rows() -> Iterator[Row]:
    s3 = runpy.run_path(str(CHECKOUT / "tests/s3.py"))
    Path("server").mkdir()
    with s3["server"](Path("server").absolute()) as port, s3["new_bucket"](port) as bucket:
        direct = {**bucket.environment, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        for environment in (os.environ, ENVIRONMENT):
            environment.update(direct)
        yield from _speed(bucket.address)
        yield from _memory(bucket.address)
        yield _saving(bucket.address)
        ENVIRONMENT.update(bucket.environment)
        yield _requests(bucket)


def _random_file(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        for _ in range(size >> 26):
            file.write(os.urandom(1 << 26))
    return path


def _speed(address: str) -> Iterator[Row]:
    remote, path = Remote(Store(), address), _random_file(Path("data.safetensors"), GIB)
    store, blob = remote.bucket.store_for_uploads, Blob(size=GIB, checksum=file_digest(path))
    sent: list[Blob] = []

    def rate(work: Any) -> float:
        os.sync()
        return GIB / 1e6 / seconds(work)

    def ours_up() -> float:
        remote.bucket.delete([key for one in sent for key, _ in one.parts()])
        return rate(lambda: sent.append(upload(remote, "0" * 16, {path: blob})[path]))

    def theirs_up() -> float:
        remote.bucket.delete(["theirs"])
        return rate(lambda: obstore.put(store, "theirs", path))

    def ours_down() -> float:
        shutil.rmtree("back", ignore_errors=True)
        return rate(lambda: download(remote, "", Path("back"), {"file": sent[-1]}))

    def stream() -> None:
        with Path("theirs").open("wb") as file:
            file.writelines(obstore.get(store, "theirs"))
        atomic.sync(Path("theirs"))

    def theirs_down() -> float:
        Path("theirs").unlink(missing_ok=True)
        return rate(stream)

    up = interleaved({"ours": ours_up, "theirs": theirs_up}, ROUNDS)
    yield ratio_row("Sending 1 GiB, with its checksum", "`obstore.put`", up["ours"], up["theirs"], "MB/s", "≥ 0.8")
    down = interleaved({"ours": ours_down, "theirs": theirs_down}, ROUNDS)
    yield ratio_row("Taking it", "`obstore.get`, to a synced file", down["ours"], down["theirs"], "MB/s", "≥ 0.8")
    remote.bucket.delete(["theirs", *(key for key, _ in sent[-1].parts())])
    for leftover in (path, Path("theirs"), Path("back")):
        atomic.remove(leftover)


def _memory(address: str) -> Iterator[Row]:
    write_project(Path("memory"))
    config = yaml.safe_load(Path("memory/config/config.yaml").read_text())
    for gigabytes in (1, 6):
        tasks = {"big": {"shell": f"truncate -s {gigabytes}G ${{out}}/file"}}
        Path("memory/config/config.yaml").write_text(yaml.safe_dump({**config, "tasks": tasks}))
        run(BIN / "snakemake", "--cores", "1", "task_big", cwd=Path("memory"))
        for command in ("push", "pull"):
            words = [command, "--config", f"remote={address}"]
            peak = (
                int(run(sys.executable, "-c", WITH_PEAK, *words, cwd=Path("memory")).partition("peak ")[2].split()[0])
                * 1.024
                / 1000
            )
            assert next(Path("memory/results").glob("_store/*/files/file")).stat().st_size == gigabytes * GIB
            shutil.rmtree("memory/results")
            what = f"Peak memory of `stagewise {command}`, {gigabytes} GiB"
            yield what, "", "", f"{peak:.0f} MB", verdict(peak, "≤ 300 MB")


def _saving(address: str) -> Row:
    def blocked(remote: str | None, seed: list[int]) -> float:
        seed[0] += 1
        shutil.rmtree("results", ignore_errors=True)
        Path("gaps").unlink(missing_ok=True)
        plan_of({**config, "remote": remote, "seed": seed[0]})
        run(BIN / "snakemake", "--cores", "1", "train_a")
        return statistics.median(map(float, Path("gaps").read_text().split()))

    write_project(Path())
    Path("gaps.py").write_text(TIMED_SAVES)
    config = {
        "model": {"_target_": "benchmarks.subjects.Large", "megabytes": 86, "each": 43},
        "data": "benchmarks.subjects.points",
        "loader": {"batch_size": 1},
        "optimizer": "torch.optim.AdamW",
        "callbacks": ["gaps.Gaps"],
        "checkpoint": {"every_steps": 1},
        "stages": [{"name": "a", "steps": 7}],
    }
    seed = [0]
    found = interleaved({"ours": lambda: blocked(address, seed), "theirs": lambda: blocked(None, seed)}, 5)
    what = "Training blocked for a 256 MiB checkpoint every 3 s, with a remote"
    return ratio_row(what, "without one", found["ours"], found["theirs"], "s", "≤ 1.0")


def _requests(bucket: Any) -> Row:
    def count() -> int:
        bucket.proxy.requests.clear()
        run(BIN / "snakemake", "--cores", "2", "--config", f"remote={bucket.address}", cwd=Path("idle"))
        return len(bucket.proxy.requests)

    write_project(Path("idle"))
    count()
    count()
    before = count()
    for number in range(3000):
        key = f"project/manifests/{number:016x}/{number:064x}.json"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"{}")
    what = "Requests of a two-stage run with nothing to do, beside 3,000 other results"
    return ratio_row(what, "without those", [count()], [before], "requests", "≤ 1")
