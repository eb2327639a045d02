import logging

import pytest

from tileway.routing import devices, plan, use_route


@pytest.fixture(autouse=True)
def _untouched_logger():
    yield
    logging.getLogger("tileway").setLevel(logging.NOTSET)


def test_each_distinct_decision_is_printed_once(run, toys, monkeypatch, capsys, caplog):
    run()
    monkeypatch.setenv("TILEWAY_LOG", "1")
    plan(toys.pool, toys.Facts(), devices.parse_arch("sm80"))
    assert capsys.readouterr().err == ""
    for length in (128, 256):
        run(length=length)
        with use_route("triton"):
            run("pool", length=length)
    lines = [f"{op}: cubin on sm90 (default)" for op in ("attend", "pool", "inner")]
    lines.append("pool: triton on sm90 (use_route)")
    assert capsys.readouterr() == ("", "".join(f"tileway: {line}\n" for line in lines))
    assert caplog.record_tuples == [("tileway", logging.INFO, line) for line in lines]


def test_a_program_that_logs_to_stderr_gets_no_line_twice(run, monkeypatch, capsys):
    monkeypatch.setenv("TILEWAY_LOG", "1")
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    run("pool")
    assert capsys.readouterr().err == "pool: cubin on sm90 (default)\n"
