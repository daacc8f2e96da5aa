"""Opening whatever holds a run."""

from os import PathLike
from pathlib import Path

from dplab.io.recording import Recording, name_in, recordings_in
from dplab.io.runfile import RunFile, is_run_file
from dplab.io.sources import json_files_by_depth
from dplab.timeline.timeline import Timeline
lazy from dplab.io.traces.assembly import load_traces
lazy from dplab.io.traces.events import NotATrace


def load(path: str | PathLike[str]) -> Timeline:
    """A saved run, a folder written by `dplab.record`, or torch.profiler's traces (a file, folder or archive)."""
    run = _read(path)
    run.name = str(path)
    return run


def _read(path: str | PathLike[str]) -> Timeline:
    source = Path(path).expanduser()
    if not source.exists():
        raise FileNotFoundError(f"Cannot open {path}: there is no such file or folder. Check the path.")
    if source.is_dir():
        if recordings_in(source):
            return _recorded(Recording(source))
        return _traced_folder(source)
    if not is_run_file(source):
        return load_traces([source], source.name.partition(".")[0])
    file = RunFile(source)
    file.read_first_frame()
    if file.about and file.about.rank is not None:
        return _recorded(Recording(source.parent, name_in(source)))
    file.read_on()
    if not (file.about and file.ended and file.rows):
        raise file.problem(f"it is {'truncated' if source.stat().st_size else 'empty'}. Copy or save it again.")
    return Timeline(file.about.facts, file.tables())


def _traced_folder(folder: Path) -> Timeline:
    """The traces that lie least deep. Recordings in its folders come before traces there."""
    inside = sorted({file.parent.name for file in folder.glob("*/*.dplab")})
    refusals = []
    for files in json_files_by_depth(folder):
        if inside and files[0].parent != folder:
            break
        try:
            return load_traces(files, folder.resolve().name)
        except NotATrace as refusal:
            refusals.append(refusal)
    if refusals and not inside:
        raise max(refusals, key=lambda refusal: refusal.is_hollow)
    hint = f" Pass one of its folders: {', '.join(inside[:8])}." if inside else ""
    raise NotATrace(f"Cannot open {folder}: it holds no recording and no trace (*.json or *.json.gz).{hint}")


def _recorded(recording: Recording) -> Timeline:
    recording.read_on()
    if not (run := recording.timeline()):
        raise ValueError(f"Cannot open {recording.folder}: {recording.why_no_step()}")
    return run
