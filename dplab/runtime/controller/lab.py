"""The Lab: warm worker processes, one for each rank."""

import io
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

lazy import torch

from dplab import checks, workloads
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs.link import Link
from dplab.errors import WorkerError
from dplab.progress import progress_bar
from dplab.runtime import protocol
from dplab.runtime.controller import fitting
from dplab.runtime.controller.pickling import pack, pack_workload
from dplab.runtime.controller.placement import Placement
from dplab.runtime.controller.supervisor import BACKGROUND, WorkerLease, WorkerSupervisor, pause_background_runners
from dplab.search import tuner
from dplab.search.options import allowed_names
from dplab.search.tuning import Tuning
from dplab.timeline.comparison import Comparison
from dplab.timeline.significance import FEWEST_ROUNDS
from dplab.timeline.timeline import Timeline
from dplab.timeline.training import Training


class Lab:
    """By default every visible GPU over NCCL; on one GPU, or on none, two ranks over gloo.

    The workers end with `close`, with the `with` block, when the Lab is dropped, or with the kernel.
    """

    def __init__(self, world_size: int | None = None, device: str | None = None, backend: str | None = None) -> None:
        self.supervisor = WorkerSupervisor(Placement(world_size, device, backend))
        self._close = weakref.finalize(self, self.supervisor.close)
        self.last: Timeline | None = None
        """The latest run, or its finished steps if it failed or was interrupted."""
        self.last_training: Training | None = None
        """Likewise, the latest result of `fit`."""
        try:
            with self._lease("a new Lab started"):
                for caveat in self.supervisor.pool.caveats:
                    print(caveat)
        except BaseException:
            self._close()
            raise

    @property
    def world_size(self) -> int:
        return len(self.supervisor.pool.workers)

    @property
    def device(self) -> str:
        return self.supervisor.hardware.device

    @property
    def backend(self) -> str:
        return self.supervisor.hardware.backend

    @property
    def pids(self) -> list[int]:
        return [] if self.supervisor.closed else [worker.pid for worker in self.supervisor.pool.workers]

    def run(self, workload: Workload | str = workloads.DEFAULT, **settings: Any) -> Timeline:
        """Train from fresh weights for `warmup + steps` optimizer steps, and report the last `steps`."""
        chosen = Settings().changed(**settings)
        pickled = pack_workload(workload)
        collector = None
        try:
            with self._lease("lab.run took the workers") as lease:
                lease.build(pickled, chosen)
                collector = lease.collector(chosen)
                with progress_bar(total=chosen.steps, unit="step", delay=2) as bar:
                    lease.train(collector, bar.update)
        except WorkerError as error:
            if not collector or len(collector.steps) < chosen.steps:
                raise
            cause = str(error).splitlines()[0].partition(": ")[2]
            note = f"Timing the steps again, untraced, failed ({cause}), so the step time includes tracing's cost and "
            note += "the weights are gone. trace_every=1 leaves that second pass out."
            collector.add_caveat(note)
            print(note)
        finally:  # after the lease, whose end takes in the last steps of an interrupted run
            self.last = collector.timeline() if collector else None
        assert self.last
        self.last.workload = workload
        return self.last

    def fit(
        self,
        workload: Workload | str,
        *,
        epochs: float = 1,
        on_progress: Callable[[Training], None] | None = None,
        **settings: Any,
    ) -> Training:
        """Train from fresh weights over a Dataset, evaluating on the workload's `test_data` after each epoch.

        `on_progress`, such as `dplab.LiveCurves()`, gets the Training after each step and at the end.
        """
        if fixed := settings.keys() & {"steps", "warmup"}:
            raise ValueError(
                f"fit counts epochs and has no {min(fixed)}; pass epochs=, or lr_warmup_steps= for the learning rate."
            )
        chosen, epochs = Settings().changed(**settings), checks.amount("epochs", epochs, "epochs")
        pickled = pack_workload(workload)

        def report(training: Training) -> None:
            self.last_training = training
            if on_progress:
                on_progress(training)

        with self._lease("lab.fit took the workers") as lease:
            lease.build(pickled, chosen)
            return fitting.fit(lease, chosen, epochs, report)

    def compare(
        self,
        workload: Workload | str = workloads.DEFAULT,
        strategies: Iterable[str | Mapping[str, Any]] = ("parameter-server", "naive", "ddp", "zero1", "zero3"),
        **settings: Any,
    ) -> Comparison:
        """Run each strategy under `settings`. In place of a name, a dict gives that run's own settings."""
        listed = [strategies] if isinstance(strategies, str) else strategies
        arms = [settings | ({"strategy": own} if isinstance(own, str) else dict(own)) for own in listed]
        for arm in arms:  # refuse before anything has run
            Settings().changed(**arm)
        return Comparison(*(self.run(workload, **arm) for arm in arms))

    def calibrate(self) -> Link:
        """Measure the real link. Later runs carry the result, and `predict` uses it unless given another."""
        with self._lease("lab.calibrate took the workers") as lease:
            return lease.calibrate()

    def tune(
        self,
        workload: Workload | str = workloads.DEFAULT,
        *,
        allow: Iterable[str] | str = (),
        budget_s: float | None = None,
        rounds: int = tuner.ROUNDS,
        candidates: Iterable[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> Tuning:
        """Find the fastest settings that give the same weights, and confirm them in `rounds` interleaved rounds.

        What changes the result is chosen only if it is in `allow`. At the end of `budget_s`, or on an interrupt, it
        returns the best so far. `candidates`, such as [{"bucket_cap_mb": 5}], take the search's place.
        """
        if fixed := settings.keys() & {"bucket_cap_mb", "bucket_cap_mb_list", "steps", "warmup"}:
            raise ValueError(f"tune chooses {min(fixed)} itself; leave it out, or see candidates= and rounds=.")
        base = Settings().changed(**settings)
        arms = None if candidates is None else [base.changed(**candidate) for candidate in candidates]
        if arms and any((arm.link, arm.seed) != (base.link, base.seed) for arm in arms):
            raise ValueError("All candidates run on one link and from one seed; pass those to tune.")
        task = tuner.Task(
            base,
            frozenset(settings),
            allowed_names(allow),
            checks.whole_number("rounds", rounds, least=FEWEST_ROUNDS),
            None if budget_s is None else checks.amount("budget_s", budget_s, "seconds"),
            arms,
        )
        pickled = pack_workload(workload)
        with self._lease("lab.tune took the workers") as lease, progress_bar(desc="Tuning", unit="run") as bar:

            def progress(doing: str, runs: int) -> None:
                bar.set_description(f"Tuning: {doing}", refresh=False)
                bar.update()

            return tuner.tune(lease, pickled, task, progress)

    def state_dict(self, rank: int = 0) -> dict[str, torch.Tensor]:
        """One rank's weights after the last run, on the CPU, under the model's own key names."""
        checks.whole_number("rank", rank, least=0, most=self.world_size - 1)
        with self._lease("lab.state_dict took the workers") as lease:
            if not self.supervisor.model:
                raise ValueError("The ranks hold no model: there was no run yet, or it failed. Call lab.run first.")
            saved = lease.ask(protocol.Weights(rank), Settings.timeout_s)[rank]
        weights: dict[str, torch.Tensor] = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
        return weights

    def call(self, function: Callable[[int, torch.device], Any], *, timeout_s: float = Settings.timeout_s) -> list[Any]:
        """Run `function(rank, device)` on every rank, with torch.distributed ready, and return the results."""
        if not callable(function):
            raise TypeError(f"lab.call got a {type(function).__name__}; pass a function (rank, device) -> result.")
        timeout_s = checks.amount("timeout_s", timeout_s, "seconds")
        pickled = pack(function, "The function")
        with self._lease("lab.call took the workers") as lease:
            return lease.call(protocol.Call(pickled), timeout_s)

    def close(self) -> None:
        for background in list(BACKGROUND):
            if background.lab is self:
                background.release_workers("the Lab was closed")
        self._close()

    def _lease(self, reason: str) -> AbstractContextManager[WorkerLease]:
        self.supervisor.check_open()
        pause_background_runners(reason)
        for background in list(BACKGROUND):
            background.join()
        return self.supervisor.lease(print)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Lab stays in the kernel")

    def __repr__(self) -> str:
        return f"Lab({'closed' if self.supervisor.closed else self.supervisor.hardware.describe()})"
