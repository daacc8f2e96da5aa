"""The tuner's answer."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy import pandas as pd

from dplab.config.settings import Settings
from dplab.search.code import wrapping_code
from dplab.search.frameworks import in_frameworks_words
from dplab.timeline.observations import Inspection
from dplab.timeline.significance import CONFIDENCE, Gain
from dplab.timeline.timeline import Timeline
from dplab.units import format_ms, format_number

WORTH_MORE_ROUNDS = 0.04  # a gain that is not yet certain


class Arm(NamedTuple):
    settings: Settings
    buckets: int
    predicted_ms: float  # NaN where the simulator has nothing to go by
    measured_ms: float
    gain: Gain  # over torch's default, in time for the same samples
    work: float  # samples in a step, over the default's
    weights_difference: float | None  # the largest, from the default's. None: not compared. NaN: they never repeat.


class Offer(NamedTuple):
    """A change that needs consent. Its gain is over the best settings before it."""

    option: str
    value: Any
    gain: float
    how: str
    changes: str


@dataclass(frozen=True, repr=False, kw_only=True)
class Tuning:
    arms: tuple[Arm, ...]  # torch's default first
    best: Arm
    ddp_only: Arm
    floor_ms: float
    """The default's predicted step with no communication."""
    good_caps_mb: tuple[float, float]
    """The uniform caps that are predicted to be within 1% of the best one, if nothing else changes."""
    advice: str
    timeline: Timeline
    """Measured steps under the best settings."""
    offers: tuple[Offer, ...]
    allowed: frozenset[str]
    rejected: Mapping[str, str]
    """For each candidate that failed or trained to other weights, why."""
    cut_short: str
    with_one_cap: Settings | None  # if the best has a size for each bucket
    inspection: Inspection

    @property
    def settings(self) -> dict[str, Any]:
        """For `lab.run(workload, **settings)`. The link and the seed are not among them."""
        best, default = self.best.settings, self.arms[0].settings
        undone = {name: getattr(best, name) for name in default.training_kwargs()}
        return undone | best.training_kwargs()

    @property
    def kwargs(self) -> dict[str, Any]:
        """The best that `DistributedDataParallel(model, **kwargs)` gives alone."""
        return self.ddp_only.settings.ddp_kwargs()

    @property
    def is_tie(self) -> bool:
        return self.best is self.arms[0]

    @property
    def gain(self) -> Gain:
        return self.best.gain

    @property
    def table(self) -> pd.DataFrame:
        columns = ["settings", "buckets", "predicted_ms", "measured_ms", "gain", "gain_low", "gain_high"]
        return pd.DataFrame([(a.settings.describe(), *a[1:4], *a.gain) for a in self.arms], columns=columns)

    @property
    def options(self) -> pd.DataFrame:
        """What changes the result, and is chosen only if it is in `allow`."""
        table = pd.DataFrame(self.offers, columns=list(Offer._fields))
        return table.assign(allowed=table["option"].isin(self.allowed)).set_index("option")

    @property
    def call(self) -> str:
        """The line for `kwargs`."""
        return f"DistributedDataParallel(model{''.join(f', {name}={own!r}' for name, own in self.kwargs.items())})"

    def code(self) -> str:
        """Source that defines `wrap(model)` for the best settings, and says them in each framework's words."""
        settings, inspection = self.best.settings, self.inspection
        words = in_frameworks_words(settings, self.with_one_cap or settings, inspection.optimizer)
        return wrapping_code(settings, inspection.structure) + "\n\n" + "".join(f"# {line}\n" for line in words)

    def _verdict(self) -> str:
        default, best = self.arms[0], self.best
        if self.is_tie and self.cut_short and all(math.isnan(arm.gain.low) for arm in self.arms[1:]):
            return "Nothing has been shown to be faster than torch's default yet."
        if self.is_tie and max(arm.gain.share for arm in self.arms) >= WORTH_MORE_ROUNDS:
            return (
                "Too noisy to tell: a gain shows, but not beyond doubt. Keep torch's default, and tune again "
                "with more rounds= or on a quieter machine."
            )
        if self.is_tie:
            took = format_ms(default.measured_ms)
            return f"A tie: nothing was measurably faster than torch's default ({took}), so keep it."
        named = ", ".join(f"{name}={own!r}" for name, own in self.settings.items())
        per = "a step" if best.work == 1 else "for the default's samples"
        sure = "not yet confirmed" if math.isnan(best.gain.low) else f"at {CONFIDENCE:.0%} confidence"
        return (
            f"Use {self.call if best is self.ddp_only else named}: {format_ms(best.measured_ms / best.work)} {per} "
            f"against {format_ms(default.measured_ms)}, a gain of {best.gain}, {sure}."
        )

    def _weights(self) -> str:
        best, default = self.best.settings, self.arms[0].settings
        changes = [
            own.changes for own in self.offers if own.value == getattr(best, own.option) != getattr(default, own.option)
        ]
        if self.is_tie:
            return ""
        if (difference := self.best.weights_difference) is None:
            return f"As allowed, it {', and '.join(changes)}." if changes else "Its weights were not compared."
        if math.isnan(difference):
            return "Its weights could not be compared, since the default's own did not move, or differ from run to run."
        return (
            f"After a few steps its weights are the default's, to {difference:.0e}."
            if difference
            else "Its weights are the default's."
        )

    def sentences(self) -> list[str]:
        """The verdict comes first, and where the times are from last."""
        best, default = self.best.settings, self.arms[0].settings
        low, high = map(format_number, self.good_caps_mb)
        caps = f"caps from {low} to {high} MiB are equally good" if low != high else f"the best cap is {low} MiB"
        all_used = default.find_unused_parameters and not best.find_unused_parameters
        sentences = [
            self._verdict(),
            self.cut_short and f"{self.cut_short}, so this is the best so far.",
            self._weights(),
            "That takes every step to use the same parameters as these did; if one does not, DDP raises." * all_used,
            f"With DDP's own arguments alone, {self.call} gains {self.ddp_only.gain}."
            * (self.ddp_only not in (self.best, self.arms[0])),
            f"Predicted for the default: {caps}, and with no communication a step takes {format_ms(self.floor_ms)}.",
            self.advice,
            *(f"Left out: {label}. {reason}" for label, reason in self.rejected.items()),
            f"Steps were {self.timeline.source}.",
        ]
        return list(filter(None, sentences))

    def _tables(self) -> list[tuple[str, pd.DataFrame]]:
        table = self.table.drop(columns=["gain_low", "gain_high"]).round(1)
        tables = [("", table.assign(gain=["", *(str(arm.gain) for arm in self.arms[1:])]))]
        if len(offers := self.options.query("not allowed").drop(columns="allowed").reset_index()):
            offers["gain"] = ["" if math.isnan(own) else f"{own:+.0%}" for own in offers["gain"]]
            tables.append(("These change the result, so they are chosen only if named in allow=:", offers.fillna("")))
        return tables

    def __repr__(self) -> str:
        tables = [
            f"\n{title}\n{own.to_string(index=False, na_rep='')}".replace("\n\n", "\n") for title, own in self._tables()
        ]
        return "\n".join([*self.sentences(), *tables])

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(sentence)}</p>" for sentence in self.sentences()]
        parts += [f"<p>{title}</p>{own.to_html(index=False, na_rep='')}" for title, own in self._tables()]
        parts.append(
            f"<details><summary>The code for your script</summary><pre>{html.escape(self.code())}</pre></details>"
        )
        return "".join(parts)
