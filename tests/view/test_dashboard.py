"""The dashboard's behaviour, from the kernel's side. test_browser.py covers the page."""

import html
import re
import shutil
import time

import msgspec
import numpy as np
import pytest
import torch
from support import bare, models, page, timelines
from support.processes import eventually
from torch import nn

import dplab
from dplab.runtime.controller.background import WINDOW
from dplab.units import format_ms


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
    return page.heading(content := page.content(board)), page.bars(content, "transfer") // 2


def test_predictions_follow_a_machine_that_has_become_faster(lab, opened):
    def data(rank, index):
        time.sleep(0.06 if index < 40 else 0.02)  # until after the predictions of step 32
        return models.regression_batch(rank, index)

    def predicted_ms():
        board.renderer.wake()
        traces = (page.received(board, "trends") or {}).get("data", [])  # they come a little after the first frames
        return max((ms for own in traces if own.get("name") == "predicted" for ms in own["y"]), default=np.inf)

    board = opened(lab, models.small(data=data))
    measured_ms = np.median(board.wait(70).step_ms[-24:])
    board.pause()
    eventually(lambda: predicted_ms() < measured_ms + 20)


def test_a_fast_drag_runs_only_the_newest_cap_and_no_frame_is_mislabelled(lab, opened):
    board = opened(lab, models.wide())
    board.wait()
    pids, frames = lab.pids, page.record_frames(board)
    expected = {"default cap": 2, "cap 0.5 MiB": 8, "cap 1 MiB": 4, "cap 2 MiB": 2, "cap 4.8 MiB": 1}
    for last in (0.5, 4.8, 1):
        for cap in (2, 4.8, 0.5, 2, last):
            board.slider.value = cap
        assert len(board.wait(2).buckets) == expected[f"cap {last} MiB"]
    assert {entry.request.settings.bucket_cap_mb for entry in board.stream.history} <= {None, 0.5, 4.8, 1}
    assert any("predicted" in page.heading(frame) for frame in frames)
    for frame in frames:
        assert page.bars(frame, "transfer") == 2 * expected[re.search(r"ddp, (.*?)  ", page.heading(frame))[1]]
    assert "measured" in drawn(board)[0]
    assert "prediction was" in page.content(board)["drawn"]
    assert board.timeline.facts.buckets == lab.run(models.wide(), steps=1, bucket_cap_mb=1).facts.buckets
    assert lab.pids == pids


def test_the_browser_holds_a_right_prediction_for_every_position(gpt_run, opened):
    board = opened(gpt_run)
    board.wait()
    held = page.received(board, "predictions")["frames"]
    assert list(map(int, held)) == list(range(round(board.slider.min / 0.05), round(board.slider.max / 0.05) + 1))
    for notch in list(held)[::6]:
        cap = float(f"{10 ** (int(notch) * 0.05):.2g}")
        expected = dplab.predict(gpt_run, bucket_cap_mb=cap)
        assert f"cap {cap:g} MiB  · {len(expected.buckets)} bucket" in page.heading(held[notch])
        assert held[notch]["length"] == pytest.approx(expected.summary()["step_ms"])
        assert expected.notes[-1] in html.unescape(held[notch]["notes"])
    assert len(board.channel.predictions) < 200_000


def test_a_step_has_one_number_through_changes_and_opens_by_it(lab, opened):
    board = opened(lab, models.wide(), link=dplab.Link(gbps=1))
    board.wait(3)
    board.slider.value = 1
    step = board.wait(3).step_numbers[1]
    assert [entry.step for entry in board.stream.history][: step + 1] == list(range(step + 1))
    page.click(board, open=[step, None])
    eventually(lambda: f"step {step}:" in drawn(board)[0] and f"Holding step {step}" in page.status(board))
    assert f"step {step}, measured on an emulated link" in page.content(board)["drawn"]

    def dot_ms():
        dots = [own for own in (page.received(board, "trends") or {"data": []})["data"] if own.get("yaxis") == "y2"]
        return dots and dict(zip(dots[0]["x"], dots[0]["y"], strict=True)).get(step)

    eventually(dot_ms)
    assert f"step {step}: {format_ms(dot_ms())}" in drawn(board)[0]
    assert format_ms(dot_ms()) in page.content(board)["tiles"]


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
    eventually(lambda: "rerun the dashboard" in page.status(board))
    assert "&lt;b&gt;bad&lt;/b&gt; batch" in page.status(board)
    with pytest.raises(dplab.WorkerError):
        board.wait()
    assert "measured" in drawn(board)[0]
    (tmp_path / "break").unlink()
    last = board.stream.history[-1].step
    board.buttons["Run"].click()
    eventually(lambda: board.stream.history[-1].step > last)
    eventually(lambda: "batch" not in page.status(board))


def test_history_is_bounded_and_an_untouched_dashboard_pauses(lab, opened):
    board = opened(lab, models.small(optimizer=lambda p: torch.optim.SGD(p, lr=0.01)))
    board.wait()
    eventually(lambda: board.stream.history[-1].step > WINDOW + 20)
    assert len(board.stream.history) == WINDOW
    board = opened(lab, models.small(), pause_after_s=0.5)
    eventually(lambda: "without a touch" in page.status(board))
    assert not board.stream.running


def test_a_refused_value_is_put_back_and_blocks_nothing(lab, opened):
    board = opened(lab, models.small(), gradient_dtype="bf16")
    board.controls.inputs["powersgd_rank"].value = 4
    assert board.controls.inputs["powersgd_rank"].get_state("index") == {"index": 0}
    eventually(lambda: "Not applied:</b> DDP takes one communication hook" in page.status(board))
    board.controls.inputs["accumulate"].value = 2
    assert board.wait().settings.accumulate == 2
    assert "Not applied" not in page.status(board)


def test_a_value_that_only_the_ranks_can_refuse_is_put_back_too(lab, opened):
    def model():
        return models.layers().apply(lambda own: setattr(own, "unused", nn.Parameter(torch.ones(()), False)))

    board = opened(lab, models.small(model=model))
    board.wait()
    board.controls.inputs["strategy"].value = "zero3"
    eventually(lambda: "none that is a scalar" in page.status(board))
    assert (board.controls.inputs["strategy"].value, board.error) == ("ddp", None)
    last = board.stream.history[-1].step
    eventually(lambda: board.stream.history[-1].step > last)


def test_the_cap_outlives_another_strategy_and_the_default_moves_the_handle(lab, opened):
    board = opened(lab, models.wide(), bucket_cap_mb=2.2, static_graph=True)
    board.wait()
    board.controls.inputs["strategy"].value = "zero3"
    board.wait()
    assert board.slider.disabled and "zero3" in board.slider.tooltip
    assert board.buttons["Tune"].disabled and "zero3" in board.buttons["Tune"].tooltip
    with pytest.raises(ValueError, match="zero3"):
        board.tune()
    assert board.stream.running
    board.controls.inputs["strategy"].value = "ddp"
    assert board.wait().settings.ddp_kwargs() == {"bucket_cap_mb": 2.2, "static_graph": True}
    assert (board.slider.value, board.buttons["Tune"].disabled) == (2.2, False)
    board.controls.default.value = True
    assert board.wait().settings.bucket_cap_mb is None
    assert board.slider.value == pytest.approx(10**board.slider.max)


def test_one_rank_cannot_be_tuned(lab1, opened):
    board = opened(lab1, models.small())
    board.wait()
    assert board.buttons["Tune"].disabled and "One rank" in board.buttons["Tune"].tooltip


def test_what_was_said_of_an_option_goes_with_it(lab, opened):
    def loss(model, batch):
        torch.is_autocast_enabled("cpu") and print("a warning about autocast")
        return models.mse(model, batch)

    board = opened(lab, models.small(loss=loss), autocast="bf16")
    eventually(lambda: "warning" in page.received(board, "texts").get("printed", ""))
    board.controls.inputs["autocast"].value = None
    board.wait(3)
    assert page.received(board, "texts")["printed"] == ""


def test_the_tune_button_applies_its_result(lab, opened):
    board = opened(lab, models.wide(), link=dplab.Link(gbps=1))
    board.buttons["Tune"].click()
    run = board.wait()
    assert run.settings.training_kwargs() == (tuning := board.stream.tuning).settings
    assert "with no communication" in page.status(board)
    assert tuning.is_tie or "<button>Copy" in page.status(board)


def test_the_slider_works_on_a_saved_run(gpt_run, opened, tmp_path):
    dplab.Timeline(msgspec.structs.replace(gpt_run.facts, calibration=None), gpt_run.tables).save(tmp_path / "run")
    board = opened(dplab.load(tmp_path / "run"))
    board.wait()
    assert "measured" in drawn(board)[0]
    board.pin()
    board.pin()
    axis = page.received(board, "frame")["axis"]
    board.slider.value = 17
    assert board.wait().source.startswith("predicted")
    assert drawn(board)[1] == 1
    assert page.received(board, "frame")["axis"] == axis
    board.controls.ranks.value = 1024
    assert board.wait().world_size == 1024
    with pytest.raises(ValueError, match="no workers"):
        board.tune()
    board.controls.inputs["link"].value = None
    assert board.controls.inputs["link"].value == gpt_run.settings.link
    eventually(lambda: "measured no real link" in page.status(board))
    board.buttons["Resume"].click()
    assert board.wait().source == gpt_run.source
    assert (board.slider.value, board.controls.ranks.value) == (2, 2)


def test_a_run_that_cannot_be_predicted_from_says_so_and_has_no_empty_chart(opened):
    board = opened(timelines.cluster(512, 150, lambda rank, step: 50 * (rank == 317 and step >= 50)))
    eventually(lambda: page.received(board, "trends"))
    assert board.slider.disabled and "The controls are off" in page.status(board)
    dots, cells = page.received(board, "trends")["data"]
    assert (dots["type"], cells["type"]) == ("scatter", "heatmap")
    late = [
        place
        for zs, row in zip(cells["z"], cells["customdata"], strict=True)
        for z, place in zip(zs, row, strict=True)
        if z > 25
    ]
    assert {rank for _, rank in late} == {317} and min(late)[0] in (50, 51)
    page.click(board, open=late[-1])
    eventually(lambda: f"step {late[-1][0]}:" in drawn(board)[0])
    assert "rank 317" in str(board.figure.layout.yaxis.ticktext[-1])


def record(lab, folder, steps, pause_s=0.0, **options):
    def train(rank, device):
        model, step, optimizer = bare.trainer(models.wide(), rank, device, **options)
        with dplab.record(model, optimizer, folder):
            for _ in range(steps):
                step()
            time.sleep(pause_s)

    lab.call(train)


def test_following_a_folder_through_several_jobs(lab, opened, tmp_path):
    board = opened(folder := tmp_path / "runs")
    eventually(lambda: "Waiting for a recording" in page.status(board))
    assert board.slider.disabled and page.received(board, "frame")["content"] is None
    board.slider.value = 1
    record(lab, folder, 6, pause_s=2.5)
    eventually(lambda: "Finished" in page.status(board))
    assert "default cap" in drawn(board)[0] and "killed" not in page.content(board)["notes"]

    page.click(board, open=[2, None])
    eventually(lambda: "Holding step 2" in page.status(board) and not board.buttons["Resume"].disabled)
    board.buttons["Resume"].click()
    eventually(lambda: "step 5:" in drawn(board)[0])

    page.click(board, open=[2, None])
    record(lab, folder, 6, bucket_cap_mb=1)
    eventually(lambda: "cap 1 MiB" in drawn(board)[0] and "step 5:" in drawn(board)[0])

    shutil.rmtree(folder)
    eventually(lambda: "Waiting for the next job" in page.status(board))
    record(lab, folder, 6, bucket_cap_mb=2)
    eventually(lambda: "cap 2 MiB" in drawn(board)[0] and "Finished" in page.status(board))
    assert (board.error, board.slider.value) == (None, 2)


def test_settings_that_make_the_model_raise_are_put_back_and_a_remedy_clears_an_error(lab, opened):
    def loss(model, batch):
        assert not torch.is_autocast_enabled("cpu"), "no halves here"
        return models.mse(model, batch)

    board = opened(lab, models.small(loss=loss), autocast="bf16")
    eventually(lambda: "Stopped by an error" in page.status(board))
    board.controls.inputs["autocast"].value = None
    assert board.wait() and "no halves" not in page.status(board)
    board.controls.inputs["autocast"].value = "bf16"
    eventually(lambda: "Not applied" in page.status(board) and "no halves here" in page.status(board))
    assert (board.controls.inputs["autocast"].value, board.error) == (None, None)


def test_powersgd_cannot_be_tuned_and_does_not_spoil_later_predictions(lab, opened):
    board = opened(lab, models.wide())
    board.wait(8)
    board.controls.inputs["powersgd_rank"].value = 1
    board.wait(8)
    assert board.buttons["Tune"].disabled and "PowerSGD" in board.buttons["Tune"].tooltip
    board.pause()
    board.controls.inputs["powersgd_rank"].value = None
    board.controls.inputs["accumulate"].value = 2
    eventually(lambda: "accumulate 2" in drawn(board)[0] and "predicted" in drawn(board)[0])


def test_wait_returns_although_every_frame_meets_a_newer_step(gpt_run, opened):
    board = opened(gpt_run)
    board.renderer.on_drawn = board.renderer.wake
    board.slider.value = 0.5
    assert board.wait(timeout_s=60).settings.bucket_cap_mb == 0.5


def test_a_change_during_a_frame_is_not_predicted_from_the_settings_before(lab, opened, monkeypatch):
    board, faults = opened(lab, models.wide()), []
    board.wait(2)
    board.pause()
    basis, inputs = board.feed.basis, board.controls.inputs

    def changing(request):
        inputs["powersgd_rank"].value = 1
        return basis(request)

    monkeypatch.setattr(board.feed, "basis", changing)
    board.renderer.on_drawn = lambda: faults.append(board.renderer.fault)
    inputs["accumulate"].value = 2
    eventually(lambda: len(faults) > 1)
    assert not any(faults)


def test_a_prediction_shows_the_same_figures_by_either_route(gpt_run, opened):
    direct, moved = opened(dplab.predict(gpt_run, world_size=64)), opened(gpt_run)
    moved.controls.ranks.value = 64
    direct.wait(), moved.wait()
    assert page.content(direct)["tiles"] == page.content(moved)["tiles"]


def test_a_folder_with_other_json_is_followed(opened, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    board = opened(tmp_path)
    eventually(lambda: "Waiting for a recording" in page.status(board))
