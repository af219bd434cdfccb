import logging
from types import SimpleNamespace

import pytest

from sparcel import progress


@pytest.fixture
def run(monkeypatch):
    """Two epochs of 3 steps, each of 100 examples and 4 seconds, after a minute of compiling."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)

    def run(total=6, done=0):
        with progress.Progress(total, 2, done) as shown:
            clock.now += 60
            for step in range(done, 6):
                clock.now += 4
                shown.advance(step // 3, float(step), 100)
                if step % 3 == 2:
                    shown.end_epoch(validation=0.5)

    return run


@pytest.mark.parametrize("total", [6, None])
def test_with_no_terminal_lines_go_through_logging(run, caplog, capsys, total):
    with caplog.at_level(logging.INFO):
        run(total)
    assert caplog.messages[0] == "epoch 1/2  loss 1  validation 0.5  25 examples/s  0:00:12 left"
    assert caplog.messages[-1] == "epoch 2/2  loss 4  validation 0.5  25 examples/s"
    assert capsys.readouterr() == ("", "")


def test_a_resumed_fit_counts_only_what_is_left(run, caplog):
    with caplog.at_level(logging.INFO):
        run(done=1)
    assert caplog.messages[0] == "epoch 1/2  loss 1.5  validation 0.5  25 examples/s  0:00:12 left"


def test_a_line_that_cannot_be_written_does_not_stop_the_run(run, monkeypatch):
    def write(text):
        tried.append(text)
        raise BrokenPipeError

    tried = []
    monkeypatch.setattr(logging.getLogger("sparcel"), "propagate", False)
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=write, flush=lambda: None))
    run()
    assert tried[-1].startswith("epoch 2/2  loss 4 ")


def test_with_no_logging_set_up_plain_lines_go_to_stderr(run, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sparcel"), "propagate", False)
    run()
    out, err = capsys.readouterr()
    assert not out and err.startswith("epoch 1/2  loss 1 ") and "\x1b" not in err


def test_a_terminal_gets_a_bar_unless_the_logger_is_quiet(run, capsys, caplog, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run()
    shown = capsys.readouterr().err
    assert "━" in shown and "25 examples/s  0:00:04 left" in shown
    with caplog.at_level(logging.WARNING, "sparcel"):
        run()
    assert capsys.readouterr() == ("", "")
