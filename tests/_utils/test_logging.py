import logging

from bnc._utils.logging import track_progress


def test_setup_time_does_not_count_toward_the_progress_rate(monkeypatch, caplog, capsys):
    clock = [0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with (
        caplog.at_level(logging.INFO, "bnc"),
        track_progress("Embedding", 1000, "images") as advance,
    ):
        clock[0] += 3600
        advance(0)
        clock[0] += 20
        advance(200)
    assert "200/1000, 10.00 images/s, 01:20 left\n" in capsys.readouterr().err
