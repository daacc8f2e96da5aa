"""The dashboard's behaviour, from the kernel's side. test_browser.py covers the page."""

import re

import pytest
import torch
from support import models
from support.processes import eventually

import dplab
from dplab.control.stream import WINDOW


@pytest.fixture
def opened():
    boards = []

    def open_board(*arguments, **settings):
        boards.append(dplab.dashboard(*arguments, **settings))
        return boards[-1]

    yield open_board
    for board in boards:
        board.close()


def drawn(board):
    """The heading, and the number of buckets drawn for each of two ranks."""
    (transfer,) = (trace for trace in board.figure.data if trace.name == "transfer")
    return board.figure.layout.annotations[0].text, len(transfer.x) // 2


def test_a_fast_drag_runs_only_the_newest_cap_and_no_frame_is_mislabelled(lab, opened):
    board = opened(lab, models.wide())
    board.wait()
    pids, frames, show = lab.pids, [], board.figure.show_frame

    def record(traces, layout):
        frames.append((layout["annotations"][0]["text"], len(traces[-1]["x"]) // 2, layout["xaxis.range"]))
        show(traces, layout)

    board.figure.show_frame = record
    expected = {"default cap": 2, "cap 0.5 MiB": 8, "cap 1 MiB": 4, "cap 2 MiB": 2, "cap 4.8 MiB": 1}
    for last in (0.5, 4.8, 1):
        for cap in (2, 4.8, 0.5, 2, last):
            board.slider.value = cap
        assert len(board.wait(2).buckets) == expected[f"cap {last} MiB"]
    assert {point.request.settings.bucket_cap_mb for point in board.feed.points()} == {None, 0.5, 4.8, 1}
    assert any("predicted" in heading for heading, *_ in frames)
    for heading, buckets, _ in frames:
        assert buckets == expected[re.search(r"ddp, (.*?)</b>", heading)[1]]
    assert "measured" in drawn(board)[0]
    assert board.timeline.facts.buckets == lab.run(models.wide(), steps=1, bucket_cap_mb=1).facts.buckets
    board.run()
    assert "prediction was" in board.painter.tiles.value
    assert lab.pids == pids

    board.controls.default.value = True
    assert board.wait().settings.bucket_cap_mb is None


def test_lab_run_and_a_second_dashboard_each_take_the_workers(lab, opened):
    first = opened(lab, models.wide(name="first"))
    first.wait()
    assert lab.run(models.small(name="plain"), steps=3).step_numbers == [0, 1, 2]
    assert "lab.run took the workers" in first.stream.status

    second = opened(lab, models.tied())
    assert second.wait(3).facts.workload == "Tied"
    count = len(first.stream.history)
    first.run()
    eventually(lambda: len(first.stream.history) > count or count == WINDOW)
    assert not second.stream.running
    assert {entry.collector.facts.workload for entry in first.stream.history} == {"first"}


def test_a_failure_shows_beside_the_last_good_steps_and_run_works_again(lab, opened, tmp_path):
    def data(rank, index):
        if (tmp_path / "break").exists():
            raise ValueError("<b>bad</b> batch")
        return models.regression_batch(rank, index)

    board = opened(lab, models.small(data=data))
    board.wait()
    (tmp_path / "break").touch()
    eventually(lambda: "&lt;b&gt;bad&lt;/b&gt; batch" in board.painter.output.value)
    with pytest.raises(dplab.WorkerError):
        board.wait()
    assert "measured" in drawn(board)[0]
    (tmp_path / "break").unlink()
    last = board.stream.history[-1].serial
    board.buttons["Run"].click()
    eventually(lambda: board.stream.history[-1].serial > last)
    eventually(lambda: not board.painter.output.value)


def test_history_is_bounded_and_an_untouched_dashboard_pauses(lab, opened):
    board = opened(lab, models.small(optimizer=lambda p: torch.optim.SGD(p, lr=0.01)))
    board.wait()
    eventually(lambda: board.stream.history[-1].serial > WINDOW + 20)
    assert len(board.stream.history) == WINDOW
    board = opened(lab, models.small(), pause_after_s=0.5)
    eventually(lambda: "without a touch" in board.painter.status.value)
    assert not board.stream.running


def test_settings_that_cannot_go_together_are_not_applied(lab, opened):
    board = opened(lab, models.small(), static_graph=True)
    board.controls.inputs["accumulate"].value = 2
    eventually(lambda: "Not applied" in board.painter.status.value)
    board.controls.inputs["static_graph"].value = False
    assert board.wait().settings.accumulate == 2


def test_the_tune_button_applies_its_result(lab, opened):
    board = opened(lab, models.wide(), link=dplab.Link(gbps=1))
    board.buttons["Tune"].click()
    run = board.wait()
    assert run.settings.ddp_kwargs() == board.stream.tuning.kwargs
    eventually(lambda: "with no communication" in board.painter.notes.value)


def test_the_slider_works_on_a_saved_run(gpt_run, opened, tmp_path):
    gpt_run.save(tmp_path / "run")
    board = opened(dplab.load(tmp_path / "run"))
    board.wait()
    assert "measured" in drawn(board)[0]
    board.pin()
    board.pin()
    axis = board.figure.layout.xaxis.range
    board.slider.value = 17
    assert board.wait().source.startswith("predicted")
    assert drawn(board)[1] == 1
    assert board.figure.layout.xaxis.range == axis
    board.controls.ranks.value = 1024
    assert board.wait().world_size == 1024
    with pytest.raises(ValueError, match="no workers"):
        board.tune()
