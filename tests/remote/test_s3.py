"""The real Snakemake against a real S3 server, with kills, outages and racing writers."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

import search_setups
from editing import LINE, by_hand, edit, weight, write_line_project
from harness import command, config, elsewhere, result, run_all, stop_at, uninterrupted, write
from remotes import has_step, manifests, pulled, steps_in, with_remote
from running import BIN, ENVIRONMENT, make_project, snakemake, started

pytestmark = pytest.mark.slow

ONE = config(checkpoint={"every_steps": 2}, callbacks=["toys.Saboteur", "toys.Pause", "toys.Ledger"])
LARGE = config(ONE, model={"_target_": "toys.Net", "width": 200_000}, stages=[{"name": "a", "steps": 6}])
TRAIN = ("train_a",)


def pausing_at(*steps):
    Path("pause").write_text(" ".join(map(str, steps)))


def trained(machine="."):
    file = Path(machine, "trained")
    return list(map(int, file.read_text().split())) if file.exists() else []


def test_a_machine_that_is_lost_in_mid_upload_and_a_kill_in_mid_download_change_no_bit(bucket):
    settings = with_remote(LARGE, bucket)
    with elsewhere("lost"):
        make_project(settings)
        pausing_at(3, 5)
        with started(*TRAIN) as run:
            run.wait_for(lambda: Path("waiting").exists() and has_step(bucket, 2))
            bucket.proxy.budget["up"] = 20e6  # the checkpoint has 26 MB
            Path("waiting").unlink()
            run.wait_for(bucket.proxy.has_stalled.is_set)
    bucket.proxy.mend()
    assert steps_in(bucket) == [[2]]
    with elsewhere("new"):
        make_project(settings)
        bucket.proxy.budget["down"] = 20e6
        with started(*TRAIN) as run:
            run.wait_for(bucket.proxy.has_stalled.is_set)
        bucket.proxy.mend()
        assert not list(Path("results/_store").glob("*/checkpoints/*"))
        assert "Resuming at step 2" in snakemake(*TRAIN).output
        assert trained() == [3, 4, 5, 6]
        found = result("results/toy/a")
    assert [one["record"]["state"] for one in manifests(bucket)] == ["done"]
    assert found == uninterrupted(LARGE)


def test_training_goes_on_through_an_outage_and_the_run_ends_only_when_its_results_are_there(bucket, monkeypatch):
    settings = with_remote(config(ONE, stages=[{"name": "a", "steps": 6}, {"name": "b", "steps": 2}]), bucket)
    make_project(settings)
    pausing_at(3)
    with started() as run:
        run.wait_for(lambda: Path("waiting").exists() and has_step(bucket, 2))
        bucket.proxy.cut()
        Path("waiting").unlink()
        run.wait_for(lambda: "Sending to" in run.output)
        assert re.search(r'The remote is behind.*"a" is .* here and at step 2 there', run.output)
        assert Path("results/toy/b/test.json").exists()
        assert '"b" is finished here and not there' in command("status")
        assert run.process.poll() is None
        bucket.proxy.mend()
        run.wait()
    with elsewhere("colleague"):
        make_project(settings)
        assert "A run would take these from the remote, and not compute them: a, b." in snakemake("-n").output
        assert snakemake().jobs == set()

    write(config(settings, stages=[*settings["stages"], {"name": "c", "steps": 1}]))
    bucket.proxy.cut()
    monkeypatch.setitem(ENVIRONMENT, "STAGEWISE_REMOTE_WAIT_SECONDS", "1")
    assert "When it answers again, run: stagewise push" in snakemake("train_c", ok=False).output
    bucket.proxy.mend()
    assert "Sent c." in command("push")


def test_two_racing_runs_train_each_step_once(bucket):
    settings = with_remote(config(ONE, stages=[{"name": "a", "steps": 6}, {"name": "b", "steps": 6}]), bucket)
    with elsewhere("first"):
        make_project(settings)
        pausing_at(3)
    with elsewhere("second"):
        make_project(settings)
        pausing_at(3)
    with started(cwd="first") as first, started(cwd="second") as second:
        first.wait_for(
            lambda: "This run waits for that" in first.output + second.output and list(Path().glob("*/waiting"))
        )
        next(Path().glob("*/waiting")).unlink()
        first.wait()
        second.wait()
    assert sorted(trained("first") + trained("second")) == list(range(1, 13))
    assert (
        result("first/results/toy/b") == result("second/results/toy/b") == uninterrupted(config(settings, remote=None))
    )


def test_a_dead_writers_lease_runs_out_and_other_code_does_not_wait(bucket):
    settings = with_remote(config(LINE, checkpoint={"every_steps": 2}, callbacks=ONE["callbacks"]), bucket)
    for machine in ("dies", "waits", "differs"):
        with elsewhere(machine):
            make_project(settings)
            write_line_project()
    edit("differs/line.py", "GAIN = 1.0", "GAIN = 2.0")
    with elsewhere("dies"):
        pausing_at(1, 5)
    with started(cwd="dies") as dying:
        dying.wait_for(Path("dies/waiting").exists)
        with elsewhere("differs"):
            assert "waits for that" not in snakemake("convert_a").output
            assert weight() == pytest.approx(by_hand((6, 2)))
        Path("dies/waiting").unlink()
        with started("convert_a", cwd="waits") as waiting:
            waiting.wait_for(lambda: "This run waits for that" in waiting.output and has_step(bucket, 4))
            dying.signal_all()
            waiting.wait()
    assert trained("waits") == [5, 6]
    assert len({one["folder"] for one in manifests(bucket)}) == 2
    with elsewhere("waits"):
        assert weight() == pytest.approx(by_hand((6, 1)))


def test_a_search_that_is_stopped_goes_on_elsewhere_with_the_same_trials(bucket):
    search = {"trials": 3, "at_once": 2, "sampler": search_setups.TPE}
    sweep, callbacks = {"optimizer.lr": {"low": 1e-3, "high": 0.5}}, ["toys.Pause"]
    local = search_setups.halving(1, sweep=sweep, search=search, callbacks=callbacks)
    with elsewhere("alone"):
        run_all(local)
        expected = search_setups.leaders(), result("results/toy/best/last")
    with elsewhere("lost"):
        make_project(with_remote(local, bucket))
        pausing_at(4)
        with started() as run:
            run.wait_for(Path("waiting").exists)
            run.process.send_signal(signal.SIGTERM)
            run.wait_for(lambda: "Stopping after this step" in run.output)
            Path("waiting").unlink()
            run.wait(ok=False)
    with elsewhere("new"):
        make_project(with_remote(local, bucket))
        run = snakemake()
        assert "Resuming at step 5" in run.output
        assert [rule.split("_")[1] for rule in run.jobs if rule.startswith("train")] == ["last"]
        assert (search_setups.leaders(), result("results/toy/best/last")) == expected


def test_after_a_task_that_is_not_sent_the_result_for_its_files_is_taken(bucket):
    tasks = {"site": {"shell": "cat /proc/self/cwd/site > ${out}/site", "push": False}}
    settings = with_remote(config(ONE, tasks=tasks, version="${result:site}"), bucket)
    for machine, site in (("first", "north"), ("second", "south")):
        with elsewhere(machine):
            Path("site").write_text(site)
            run_all(settings)
            command("push")
    with elsewhere("third"):
        make_project(settings)
        Path("site").write_text("north")
        snakemake()
        assert trained() == []
        assert Path("results/toy/a/checkpoint.ckpt").exists()


def test_after_a_task_that_writes_the_data_into_the_project_the_result_for_that_data_is_taken(bucket):
    tasks = {"prepare": {"shell": "python prepare.py"}}
    data = {"_target_": "line.points", "folder": "prepared"}
    settings = with_remote(config(LINE, tasks=tasks, data=data, version="${result:prepare}"), bucket)
    for machine in ("first", "second"):
        with elsewhere(machine):
            make_project(settings)
            write_line_project()
            Path("prepare.py").write_text("import shutil\nshutil.copytree('points', 'prepared')\n")
            snakemake("convert_a")
            assert weight() == pytest.approx(by_hand((6, 1)))
    assert trained("second") == []


def test_the_foreground_command_resumes_from_the_remote_and_sends_its_result(bucket):
    settings = with_remote(ONE, bucket)
    with elsewhere("first"):
        make_project(settings)
        stop_at(settings, 5)
        command("push")
    with elsewhere("second"):
        make_project(settings)
        subprocess.run([BIN / "stagewise", "run", "a"], check=True, env=ENVIRONMENT)
        assert trained() == list(range(6, 13))
    assert {one["record"]["state"] for one in manifests(bucket)} == {"done"}


def test_wrong_credentials_or_a_missing_bucket_fail_before_training(bucket, monkeypatch):
    make_project(with_remote(ONE, "s3://no-such-bucket/project"))
    failed = snakemake(ok=False)
    assert "s3://no-such-bucket/project cannot be written: it answers NoSuchBucket" in failed.output
    write(with_remote(ONE, bucket))
    command("push")  # so that an outage would now be tolerated
    monkeypatch.setitem(ENVIRONMENT, "AWS_SECRET_ACCESS_KEY", "a-wrong-secret-key")
    output = snakemake(ok=False).output
    assert "it answers SignatureDoesNotMatch" in output
    assert "a-wrong-secret-key" not in output
    assert trained() == []


def test_credentials_and_the_endpoint_come_from_a_profile(bucket, monkeypatch):
    settings = {name.lower(): bucket.environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    lines = [
        f"{name} = {value}"
        for name, value in {**settings, "endpoint_url": bucket.environment["AWS_ENDPOINT_URL"]}.items()
    ]
    Path("aws").write_text("\n".join(["[profile lab]", *lines]))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("aws").absolute()))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    run_all(with_remote(ONE, bucket))
    command("push")
    assert len(manifests(bucket)) == 1


def test_a_reader_without_credentials_pulls_from_a_public_bucket(bucket, monkeypatch):
    settings = with_remote(ONE, bucket)
    with elsewhere("author"):
        run_all(settings)
        command("push")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert 'Stage "a" is taken from the remote' in pulled(settings)
    assert "no credentials were found" in command("push", ok=False)


def test_source_with_a_secret_is_not_sent_and_the_run_fails_at_its_end(bucket):
    make_project(with_remote(LINE, bucket))
    write_line_project()
    edit("line.py", "GAIN = 1.0", f"GAIN, KEY = 1.0, '{bucket.environment['AWS_SECRET_ACCESS_KEY']}'")
    output = snakemake(*TRAIN, ok=False).output
    assert "line.py holds the value of a secret (AWS_SECRET_ACCESS_KEY)" in output
    assert "Traceback" not in output
    assert Path("results/toy/a/checkpoint.ckpt").exists()
    assert bucket.keys("files/") == bucket.keys("code/") == []
    write(Path("Snakefile").read_text() + "\nrule own:\n    input: rules.train_a.output, 'absent.txt'\n", "Snakefile")
    output = snakemake("own", ok=False).output
    assert "MissingInputException" in output  # that failure hides no other
    assert "line.py holds the value of a secret" in output
    assert "Traceback" not in output


def test_the_requests_of_an_idle_run_do_not_grow_with_the_bucket(bucket):
    def requests():
        bucket.proxy.requests.clear()
        command("pull")
        command("push")
        return len(bucket.proxy.requests)

    run_all(with_remote(ONE, bucket))
    command("push")
    before = requests()
    for number in range(1001):  # a listing returns 1,000 at a time
        key = f"project/manifests/{number:016x}/{number:064x}.json"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"{}")
    assert requests() == before < 12


def test_doctor_tries_the_remote_and_finds_a_store_where_every_writer_wins(bucket, monkeypatch):
    from stagewise.doctor import remote_trials
    from stagewise.remote.connection import Remote
    from stagewise.remote.object_stores import ObjectBucket
    from stagewise.store.folders import Store

    make_project(with_remote(ONE, bucket))
    done = subprocess.run([BIN / "stagewise", "doctor"], capture_output=True, text=True, env=ENVIRONMENT, check=True)
    assert "ok      Of several writers that race for a lease, one wins." in done.stdout
    assert bucket.keys() == ["project/clock/now"]
    monkeypatch.setattr(ObjectBucket, "create", lambda self, key, data: self.put(key, data) or True)
    failed = [check for check, problem in remote_trials.try_remote(Remote(Store(), bucket.address)) if problem]
    assert failed == [remote_trials.ONE_WINNER]
