"""What the checks cost a stage of ten minutes. Steps scatter by more than that, so the checks' own time is taken."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from benchmarks.measuring import Row, plan_of, runner_for, seconds, verdict
from benchmarks.steps import transformer
from stagewise.training.checks.probe import ProbeRecorder
from stagewise.training.checks.resume_check import ResumeCheck
from stagewise.training.checks.stage_checks import StageChecks
from stagewise.training.checks.traces import Tracer
from stagewise.user_state.snapshot import Snapshot

_MINUTES = 10
_FUNCTIONS = {
    StageChecks: ("before_step",),
    ResumeCheck: ("begin",),
    ProbeRecorder: ("answer",),
    Tracer: ("on_train_batch_start", "on_before_backward"),
    Snapshot: ("__init__", "changes", "restore"),
}
_CONTEXTS = ("around_micro_batch", "around_validation")


class _Stopwatch:
    """Adds up the time within some functions. A call within another counts once."""

    def __init__(self) -> None:
        self.seconds, self.depth = 0.0, 0

    def function(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.depth, began = self.depth + 1, time.perf_counter()
            try:
                return plain(*args, **kwargs)
            finally:
                self.depth -= 1
                self.seconds += 0 if self.depth else time.perf_counter() - began

        return timed

    def context(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Its start and its end, without what runs within it."""

        @contextmanager
        def timed(*args: Any, **kwargs: Any) -> Iterator[None]:
            with ExitStack() as stack:
                self.function(stack.enter_context)(plain(*args, **kwargs))
                yield
                self.function(stack.close)()

        return timed


def rows() -> Iterator[Row]:
    config = {
        **transformer(10**9),
        "model": {"_target_": "examples.demo.transformer.ByteTransformer", "width": 96, "layers": 2, "heads": 4},
        "validation": {"every_steps": 200, "limit_batches": 4},
        "checkpoint": {"every_minutes": 1},
        "stopping": {"max_minutes": _MINUTES},
    }
    (stage,), watch = plan_of(config).stages, _Stopwatch()
    with ExitStack() as patches:
        for owner, names in _FUNCTIONS.items():
            for name in names:
                patches.enter_context(mock.patch.object(owner, name, watch.function(getattr(owner, name))))
        for name in _CONTEXTS:
            patches.enter_context(mock.patch.object(StageChecks, name, watch.context(getattr(StageChecks, name))))
        whole = seconds(lambda: runner_for(stage).train())
    share = 100 * watch.seconds / whole
    what = "The checks in ten minutes of the demo's transformer"
    yield what, "the stage", f"{share:.2f}%", f"{watch.seconds:.3g}, {whole:.0f} s", verdict(share, "≤ 1")
