"""Trains a subject in each way, and compares what Stagewise gives with the subject's reference."""

import json
import multiprocessing
import os
import signal
import traceback
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import torch

import forks
from harness import STORE, config, elsewhere, plan, rows, run_all, train
from stagewise.errors import StagewiseError
from stagewise.launch.training_job import attempt
from zoo.case import BATCH_SIZE, PARTS, Skipped
from zoo.outcomes import Outcome

_FORK = multiprocessing.get_context("fork")
_TOLERANCE = 2e-3  # of the change that training makes to a tensor


class Mismatch(Exception):
    """Stagewise has given another result than the reference, or has stopped where nothing was wrong."""


def examine(case_class, name):
    """Works in the current folder."""
    try:
        with _without_stagewise("it cannot be built"):
            case = case_class(name)
        ways = _Ways(case)
    except Skipped as reason:
        return Outcome("skipped", str(reason))
    problems = {"failed": [], "refused": [], "skipped": []}
    for chain in ([ways.straight, ways.exported], [ways.killed], [ways.divided, ways.on_two_processes]):
        for way in chain:
            try:
                way()
                continue
            except Skipped as reason:
                problems["skipped"].append(f"{way.__name__}: {reason}")
            except StagewiseError as refusal:
                problems["refused"].append(f"{way.__name__}: {refusal}")
            except Exception as error:
                traceback.print_exc()
                problems["failed"].append(f"{way.__name__}: {_one_line(error)}")
            break
        if ways.folder is None:  # which the other ways are compared with
            break
    verdict = next((verdict for verdict, found in problems.items() if found), "passed")
    return Outcome(verdict, " | ".join(text for found in problems.values() for text in found), ways.notes)


def rehearse(case):
    """Run a subject's jobs and judge nothing, for the sake of their imports."""
    with suppress(Exception):  # which its own turn will report
        run_all(case.settings())


class _Ways:
    def __init__(self, case):
        self.case = case
        self.notes = []
        self.folder = self.divided_folder = self.share = None
        with _without_stagewise("its reference fails"):
            self.reference = case.reference()
            self.answer = case.answer(self.reference.model)
        weights, first = self.reference.weights, self.reference.first_weights
        if not all(value.isfinite().all() for value in [self.answer["loss"], *self.reference.model.parameters()]):
            raise Skipped("its reference diverges")
        if all(key in first and torch.equal(value, first[key]) for key, value in weights.items()):
            raise Skipped("its reference changes no weight")

    def straight(self):
        with elsewhere("straight"):
            self.folder = train(self.case.settings()).path.resolve()
        try:
            self._compare_weights(self.folder, self.reference)
        except Mismatch:
            if _same_bits(self.case.reference().weights, self.reference.weights):
                raise
            self.folder = None
            raise Skipped("its reference does not repeat itself") from None

    def exported(self):
        with elsewhere("straight"), _no_alarm():
            run_all(self.case.settings())
        metrics = json.loads((self.folder / "validation.json").read_text())["metrics"]
        loss = torch.tensor(metrics.get("loss", metrics.get("val_loss")))
        _compare("the validation's loss", loss, self.answer["loss"], 1e-4 * self.answer["loss"].abs())
        logits = self.answer["logits"]
        for name, model in self.case.exports(self.folder, self.reference.model).items():
            if model is None:
                self.notes.append(f"no {name}/")
            else:
                scale = logits[logits.isfinite()].abs().max()
                _compare(f"the answer of {name}", self.case.answer(model)["logits"], logits, 1e-4 * scale)

    def killed(self):
        settings = config(self.case.settings(), checkpoint={"milestones": [self.case.saved_step]})
        settings["callbacks"].append({"_target_": "zoo.user_code.Killer", "step": self.case.killed_step})

        def first_attempt():
            os.environ["ZOO_KILLS"] = "1"
            train(settings)

        with elsewhere("killed"):
            process = _FORK.Process(target=first_attempt)
            process.start()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                raise Mismatch(f"the first attempt was not killed, but has ended with {process.exitcode}")
            with _no_alarm():
                folder = train(settings)
            _compare_bits(folder.path.resolve(), self.folder)

    @cached_property
    def _divided_settings(self):
        return config(self.case.settings(), loader={"micro_batch_size": BATCH_SIZE // PARTS})

    def divided(self):
        with _without_stagewise("its reference fails when divided"):
            share = self.case.exact_share()
            self.share = share or "labels"
            reference = self.case.reference(PARTS, self.share)
        with elsewhere("divided"):
            self.divided_folder = train(self._divided_settings).path.resolve()
        try:
            self._compare_weights(self.divided_folder, reference)
        except Mismatch:
            if share:
                raise
            # No share is the right one, and the manual takes such a loss for a mean over its samples.
            self.share = "samples"
            self._compare_weights(self.divided_folder, self.case.reference(PARTS, self.share))
        recorded = [_division(folder) for folder in (self.folder, self.divided_folder)]
        if share is None and not all(recorded):
            raise Mismatch("its samples see each other, but the result does not record its division")
        if share is None:
            self.notes.append("depends on the division")
        elif any(recorded):
            reason = next(filter(None, recorded))["reason"]
            self.notes.append(f"recorded as dependent, though it equals the undivided batch: {reason}")

    def on_two_processes(self):
        with elsewhere("two"):
            stage = plan(config(self._divided_settings, resources={"processes": 2})).stages[0]
            folder = STORE.folder(stage.fingerprint)
            error = attempt(folder, stage, lambda lock: forks.train(stage, _FORK)).error
            if error:
                is_refusal = "Traceback" not in forks.LOG.read_text() and not error.startswith("exit statuses")
                raise StagewiseError(error) if is_refusal else Mismatch(error)
            path = folder.path.resolve()
        try:
            _compare_bits(path, self.divided_folder)
        except Mismatch:
            if not all((_division(one) or {}).get("processes") for one in (path, self.divided_folder)):
                raise
            self._compare_weights(path, self.case.reference_of_replicas(self.share))
            self.notes.append("depends on the number of processes")

    def _compare_weights(self, folder, reference):
        expected, first, found = (
            self.case.comparable({key: value for key, value in weights.items() if isinstance(value, torch.Tensor)})
            for weights in (reference.weights, reference.first_weights, _trained_weights(folder))
        )
        if odd := sorted(expected.keys() ^ found.keys()):
            raise Mismatch(f"only one side has {odd[:3]}")
        changes = {key: _largest(value, first.get(key, 0)) for key, value in expected.items()}
        noise = 1e-5 * max(changes[key] for key, value in expected.items() if value.is_floating_point())
        for key, value in expected.items():
            rounding = 5e-7 * _largest(value, 0) + noise
            _compare(key, found[key], value, _TOLERANCE * changes[key] + rounding if value.is_floating_point() else 0)


@cache
def _checkpoint(folder):
    return torch.load(folder / "checkpoint.ckpt", weights_only=False)  # which is several times as fast


def _trained_weights(folder):
    checkpoint = _checkpoint(folder)
    weights = checkpoint["state_dict"]
    is_shared = all(key.startswith("model.") for key in weights)
    return {key.removeprefix("model."): value for key, value in weights.items()} if is_shared else weights


def _division(folder):
    return json.loads((folder / "stage.json").read_text())["made_from"]["spans"][-1].get("division")


def _largest(first, second):
    """The largest difference. Equal infinities have none."""
    second = torch.as_tensor(second)
    difference = torch.where(first == second, 0, first.double() - second.double()).abs()
    return float(difference.max()) if difference.numel() else 0


def _compare(what, found, expected, tolerance):
    if found.shape != expected.shape:
        raise Mismatch(f"{what} has the shape {list(found.shape)}, not {list(expected.shape)}")
    if not (difference := _largest(found, expected)) <= tolerance:
        raise Mismatch(f"{what} is off by {difference:.2g}, where {tolerance:.2g} is allowed")


def _compare_bits(folder, expected_folder):
    def summary(folder):
        checkpoint = _checkpoint(folder)
        return {key: checkpoint[key] for key in ("state_dict", "optimizer_states", "lr_schedulers", "global_step")} | {
            "losses": [(row.get("loss"), row.get("val_loss")) for row in rows(folder)]
        }

    found, expected = summary(folder), summary(expected_folder)
    if different := [key for key in expected if not _same_bits(found[key], expected[key])]:
        raise Mismatch(f"other bits in {', '.join(different)}")


def _same_bits(first, second):
    if isinstance(first, torch.Tensor):
        return torch.equal(first.to_dense(), second.to_dense())
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same_bits(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same_bits, first, second))
    return first == second


@contextmanager
def _without_stagewise(consequence):
    """What goes wrong in here is the library's own failure."""
    try:
        yield
    except Skipped:
        raise
    except Exception as error:
        traceback.print_exc()
        raise Skipped(f"{consequence}: {_one_line(error)}") from None


@contextmanager
def _no_alarm():
    """Once a subject has trained, a refusal to resume, evaluate or export it is a false alarm, or lost work."""
    try:
        yield
    except StagewiseError as error:
        raise Mismatch(f"it stops: {error}") from error


def _one_line(error):
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, Mismatch) else f"{type(error).__name__}: {text}"
