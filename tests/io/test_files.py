import json
import os
import pickle
import tracemalloc

import pandas as pd
import pytest
from support.timelines import cluster

import dplab
from dplab.io import runfile
from dplab.timeline import tables


@pytest.fixture
def saved(gpt_run, tmp_path):
    gpt_run.save(path := tmp_path / "new földer" / "run 1.dplab")
    return path


def test_a_run_comes_back_whole(gpt_run, saved):
    loaded = dplab.load(str(saved))
    assert loaded.facts == gpt_run.facts
    for table in ("spans", "steps", "buckets"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(gpt_run, table))


def test_a_prediction_stays_a_prediction(gpt_run, tmp_path):
    link = dplab.Link.two_level(within="nvlink-a100", between="ethernet-25g")
    predicted = dplab.predict(gpt_run, world_size=64, link=link)
    predicted.save(tmp_path / "p")
    assert dplab.load(tmp_path / "p").facts == predicted.facts


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: b"", "empty"),
        (lambda good: good[:5], "truncated"),
        (lambda good: good[: len(good) // 2], "truncated"),
        (lambda good: good[:-1], "truncated"),
        (lambda good: good[:-100] + bytes([good[-100] ^ 1]) + good[-99:], "damaged"),
        (lambda good: good[:8] + (runfile.VERSION + 1).to_bytes(4, "little") + good[12:], "newer format"),
        (lambda good: b"step,loss\n0,2.3\n", "not a dplab run"),
        (lambda good: pickle.dumps({"a": 1}), "not a dplab run"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(saved, spoil, cause):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=rf"run 1\.dplab.*{cause}"):
        dplab.load(saved)


def test_a_failed_save_leaves_the_earlier_file(gpt_run, saved, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        dplab.predict(gpt_run, bucket_cap_mb=9).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_of_format_1_opens(request):
    run = dplab.load(request.path.parents[1] / "data" / "format-1.dplab")
    assert (run.label, run.step_numbers) == ("mlp: ddp, cap 4 MiB", [0, 1, 2])
    assert list(run.buckets["nbytes"]) == [4223016, 4202496, 4202496]
    assert run.summary()["transfer_ms"] == pytest.approx(run.settings.link.all_reduce_ms(12628008, 2), rel=0.02)
    assert len(dplab.predict(run, bucket_cap_mb=25).buckets) == 1


def test_a_recording_of_format_1_opens_whole_and_saves_as_the_present_format(request, tmp_path):
    run = dplab.load(request.path.parents[1] / "data" / "recording-1")
    # As the version that wrote it reports them.
    expected = {
        "step_ms": 3.54486,
        "comm_ms": 2.32518,
        "exposed_ms": 1.86224,
        "peer_wait_ms": 0.19838,
        "sent_bytes": 5636,
    }
    assert run.summary()[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert (len(run.spans), len(run.buckets), run.traced.all()) == (640, 3, True)
    assert set(run.spans.query("kind == 'all_reduce'")["group"]) == {(0, 1)}
    run.save(tmp_path / "run")
    pd.testing.assert_frame_equal(dplab.load(tmp_path / "run").spans, run.spans)


def test_a_long_run_is_exported_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SPANS_IN_PIECE", 300)
    run = cluster(2, 1000, lambda rank, step: 0)
    tracemalloc.start()
    run.to_trace(path := tmp_path / "trace.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert sum(own["ph"] == "X" for own in json.loads(path.read_text())["traceEvents"]) == 2 * 1000 * 4
