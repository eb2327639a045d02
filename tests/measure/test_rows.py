from tileway.measure.cases import Benchmark, Mode, Peer, Target, bar_and_goal
from tileway.measure.rows import Entry, Measurement, distinct, rows_of

PEERS = Peer("slow", print), Peer("quick", print), Peer("dense", print, yardstick=True)
TARGETS = (
    Target("bar", "cubin", Mode.FORWARD, 1.5, ("slow", "quick")),
    Target("goal", "cubin", Mode.FORWARD, 2.5, ("slow", "quick")),
    Target("bar", "cubin", Mode.FORWARD, 1.6),
    Target("bar", "triton", Mode.FORWARD, 9.0, ("slow",)),
)


def entries(*modes, values="noise"):
    benchmark = Benchmark("shape", values, print, PEERS, modes, TARGETS)
    return [Entry("op", benchmark, mode, contender) for mode in modes for contender in ("cubin", *PEERS)]


def timed(entries, *times):
    measurements = (Measurement(ok=ms is not None, ms=ms, peak_per_output=1.25) for ms in times)
    return rows_of(entries, dict(zip((entry.key for entry in distinct(entries)), measurements, strict=False)), "gpu")


def test_a_target_is_held_against_the_faster_peer():
    ours, *peers = timed(entries(Mode.FORWARD), 2.0, 8.0, 4.0, 20.0)
    assert ours.speedup == {"slow": 4.0, "quick": 2.0, "dense": 10.0}
    assert [(outcome.measured, outcome.met) for outcome in ours.targets] == [(2.0, True), (2.0, False), (1.25, True)]
    assert [(peer.route, peer.speedup, peer.targets) for peer in peers] == [(None, {}, ())] * 3


def test_a_target_is_not_met_by_the_faster_peer_failing():
    ours, *_ = timed(entries(Mode.FORWARD), 2.0, 8.0, None, 20.0)
    assert [outcome.met for outcome in ours.targets] == [None, None, True]


def test_a_run_that_is_cut_short_has_the_rows_so_far():
    assert [row.contender for row in timed(entries(Mode.FORWARD), 2.0, 8.0)] == ["tileway cubin", "slow"]


def test_the_deterministic_pass_is_held_against_the_peers_ordinary_one():
    both = entries(Mode.TRAINING, Mode.DETERMINISTIC)
    assert len(distinct(both)) == 5
    deterministic = timed(both, 2.0, 8.0, 4.0, 20.0, 4.0)[4]
    assert (deterministic.mode, deterministic.speedup["slow"]) == ("deterministic", 2.0)


def test_a_peer_is_timed_once_for_both_precisions():
    both = entries(Mode.FORWARD, Mode.INT8)
    assert len(distinct(both)) == 5
    int8 = timed(both, 2.0, 8.0, 4.0, 20.0, 1.0)[4]
    assert (int8.mode, int8.speedup["slow"]) == ("int8", 8.0)


def test_a_yardstick_is_timed_once_for_all_values():
    jobs = distinct(entries(Mode.FORWARD) + entries(Mode.FORWARD, values="smooth"))
    assert [entry.name for entry in jobs if entry.benchmark.values == "smooth"] == ["tileway cubin", "slow", "quick"]


def test_a_host_target_with_no_peer_is_in_microseconds():
    targets = [Target("goal", "cubin", Mode.HOST, value) for value in (7.0, 12.0)]
    benchmark = Benchmark("short", "noise", print, (), (Mode.HOST,), targets)
    (ours,) = timed([Entry("op", benchmark, Mode.HOST, "cubin")], 0.008)
    assert [(each.measured, each.unit, each.met) for each in ours.targets] == [(8.0, "us", False), (8.0, "us", True)]


def test_a_target_over_another_mode_is_held_against_the_routes_own_time():
    targets = bar_and_goal("cubin", Mode.BACKWARD, 4.0, 2.5, over=Mode.FORWARD, time=True)
    benchmark = Benchmark("shape", "noise", print, (), (Mode.FORWARD, Mode.BACKWARD), targets)
    both = [Entry("op", benchmark, mode, "cubin") for mode in benchmark.modes]
    assert [(each.measured, each.met) for each in timed(both, 2.0, 6.0)[1].targets] == [(3.0, True), (3.0, False)]
    assert [each.met for each in timed(both[1:], 6.0)[0].targets] == [None, None]


def test_a_memory_target_is_held_against_the_peers_peak():
    targets = [Target("bar", "cubin", Mode.FORWARD, value, ("dense",), memory=True) for value in (1.15, 1.05)]
    benchmark = Benchmark("shape", "noise", print, PEERS[2:], targets=targets)
    ours, dense = (Entry("op", benchmark, Mode.FORWARD, contender) for contender in ("cubin", PEERS[2]))
    measured = {ours.key: Measurement(ok=True, ms=1.0, peak_bytes=110)}
    assert [each.met for each in rows_of([ours, dense], measured, "gpu")[0].targets] == [None, None]
    measured[dense.key] = Measurement(ok=True, ms=2.0, peak_bytes=100)
    outcomes = rows_of([ours, dense], measured, "gpu")[0].targets
    assert [(each.measured, each.met) for each in outcomes] == [(1.1, True), (1.1, False)]


def test_a_time_target_is_held_against_the_faster_peer():
    targets = bar_and_goal("cubin", Mode.HOST, 5.0, 3.0, ("slow", "quick"), time=True)
    benchmark = Benchmark("shape", "noise", print, PEERS[:2], (Mode.HOST,), targets)
    ours, *_ = timed([Entry("op", benchmark, Mode.HOST, each) for each in ("cubin", *PEERS[:2])], 8.0, 4.0, 2.0)
    assert [(each.measured, each.met) for each in ours.targets] == [(4.0, True), (4.0, False)]
    assert ours.targets[0].of == "time over the faster of slow and quick, at most"
