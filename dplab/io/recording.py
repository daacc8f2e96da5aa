"""A folder that `dplab.record` has written, or is writing."""

from pathlib import Path

import msgspec

from dplab.io.runfile import RunFile
from dplab.timeline.merging import alignment_notes, merge
from dplab.timeline.timeline import Timeline

_PATTERN = "*.rank*.dplab"


def sessions(folder: Path) -> list[str]:
    """Oldest first: a recording's name starts with its time."""
    return sorted({path.name.partition(".rank")[0] for path in folder.glob(_PATTERN)})


class Recording:
    def __init__(self, folder: Path, session: str | None = None, keep: int | None = None) -> None:
        """The newest recording in `folder`, unless `session` names one; its last `keep` steps."""
        self.folder = folder
        self.session = session
        self._wanted, self._keep = session, keep
        self._files: dict[Path, RunFile] = {}

    def read_on(self) -> bool:
        """Whether anything is new."""
        self.session = self._wanted or max(sessions(self.folder), default=None)
        paths = [path for path in self.folder.glob(_PATTERN) if path.name.startswith(f"{self.session}.rank")]
        self._files = {path: self._files.get(path) or RunFile(path) for path in paths}
        try:
            news = [file.read_on() for file in self._files.values()]
        except FileNotFoundError:  # it is being deleted
            return False
        for file in self._files.values() if self._keep else ():
            file.keep_last(self._keep or 0)
        return any(news)

    @property
    def written_at(self) -> float:
        return max((file.written_at for file in self._files.values()), default=0.0)

    @property
    def ended(self) -> bool:
        return bool(self._files) and all(file.ended for file in self._files.values())

    def timeline(self) -> Timeline | None:
        started = [(file.about, file) for file in self._files.values() if file.about and file.rows]
        abouts = {about.rank or 0: about for about, _ in started}
        if not started:
            return None
        parts = {about.rank or 0: file.tables() for about, file in started}
        tables, error_ms = merge(parts, {rank: about.clock for rank, about in abouts.items()})
        if not len(tables.steps):
            return None
        every = [abouts[rank].facts for rank in sorted(abouts)]
        notes = alignment_notes(error_ms, len(every), every[0].hardware.world_size)
        if not self.ended:
            notes.append("The recording has no end: the job is still running, or was killed.")
        if not self._wanted and (count := len(sessions(self.folder))) > 1:
            notes.append(f"This is the newest of {count} recordings in the folder; load a file of another to see that.")
        facts = msgspec.structs.replace(
            every[0],
            memory=tuple(own for facts in every for own in facts.memory),
            has_unused_parameters=any(facts.has_unused_parameters for facts in every),
            hidden_waits=tuple(sorted({phase for facts in every for phase in facts.hidden_waits})),
            clock_error_ms=(error_ms or 0.0) + max(facts.clock_error_ms for facts in every),
            caveats=(*dict.fromkeys(own for facts in every for own in facts.caveats), *notes),
        )
        return Timeline(facts, tables, self.folder.glob(_PATTERN))
