from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyarms import InputError, RunError
from manyarms.knobs.job import KnobsJob
from manyarms.knobs.quantities import format_quantity, parse_quantity, same_unit
from manyarms.knobs.settings import KnobsSettings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("text", "value", "unit"),
    [
        ("850.00ms", 0.85, "s"),
        ("900 µs", 0.0009, "s"),
        ("1.5m", 90, "s"),
        ("2 Seconds", 2, "s"),
        ("1m30.500s", 90.5, "s"),
        ("1:02:03", 3723, "s"),
        ("0:01.25", 1.25, "s"),
        ("1,234 ns/op", 1.234e-6, "s/op"),
        ("5,933", 5933, ""),
        ("12,34,567", 1234567, ""),
        ("1,234,567.5", 1234567.5, ""),
        ("1'234", 1234, ""),
        ("1\u202f234,5", 1234.5, ""),
        ("1.234,5", 1234.5, ""),
        ("1.234.567", 1234567, ""),
        ("0,933", 0.933, ""),
        ("1.234", 1.234, ""),
        ("−1e-3", -0.001, ""),
        ("12.5,", 12.5, ""),
        ("12.5%", 12.5, "%"),
        ("1.2k", 1200, ""),
        ("3.4M", 3.4e6, ""),
        ("1.2k req/sec", 1200, "req/s"),
        ("1200 req/s", 1200, "req/s"),
        ("2GiB", 2**31, "B"),
        ("512 bytes", 512, "B"),
        ("1.5 MB/s", 1.5e6, "B/s"),
        ("9.4 Gbits/sec", 9.4e9, "bit/s"),
        ("1.2 Mpps", 1.2e6, "pps"),
        ("900 Kelem/s", 9e5, "elem/s"),
        ("1.2 GFLOPS", 1.2e9, "FLOPS"),
        ("900 mJ", 0.9, "J"),
        ("900 ps", 9e-10, "s"),
        ("1h2m", 3720, "s"),
        ("1s 200ms", 1.2, "s"),
        ("0:01.23elapsed", 1.23, "s"),
        ("1’234", 1234, ""),
        ("3 Threads", 3, "Threads"),
    ],
)
def test_numbers_are_read_as_benchmarks_print_them(text, value, unit):
    assert parse_quantity(text)[:2] == (pytest.approx(value), unit)


@pytest.mark.parametrize("text", ["", "ms", "1.2.3", "1,23,4", "12 34", "1e999", "5 of 7", "0x1F"])
def test_what_is_no_number_is_not_guessed_at(text):
    assert parse_quantity(text) is None


@given(
    st.floats(1e-9, 1e15),
    st.sampled_from([1, -1]),
    st.sampled_from(["", "s", "B", "B/s", "bit/s", "%", "/s"]),
)
def test_a_figure_is_written_without_an_exponent_and_reads_back(size, sign, unit):
    text = format_quantity(sign * size, unit)
    assert "e" not in text
    assert parse_quantity(text)[:2] == (pytest.approx(sign * size, rel=1e-3), unit)


def test_a_plural_is_the_same_unit():
    assert same_unit("error", "errors")
    assert not same_unit("s", "")


def tune(figures, pattern=r"result (.+)", **metric):
    cases = " ".join(f"{n}) echo 'result {figure}';;" for n, figure in enumerate(figures))
    knobs = {"n": {"range": [0, len(figures) - 1]}}
    metrics = {"m": {"pattern": pattern} | metric}
    benchmark = f"case $KNOB_N in {cases} esac"
    job = KnobsJob(KnobsSettings(job="knobs", trials=7, knobs=knobs, benchmark=benchmark, metrics=metrics))
    job.folder = Path.cwd()
    job.start(None)
    while not job.finished:
        job.step()
    return job.result()


def test_changing_units_are_compared_and_reported_as_one_quantity():
    result = tune(["1.20s", "850.00ms", "900.00us", "3 kB"], max="1ms")
    assert (result["best_config"], result["best_value"], result["failed_trials"]) == ({"n": 2}, 0.0009, 1)
    assert KnobsJob.reporter.summary(result)["Best"] == "m 900 µs"


@pytest.mark.parametrize(
    ("figures", "pattern", "best"),
    [
        (["850.00ms", "1.20s", "900us"], r"([\d.]+)", 0.9),
        (["1.2 GiB", "900 MiB"], r"([\d.]+) [MG]iB", 900 / 1024),
        (["950 B", "1.2k"], r"([\d.]+)", 950),
        (["1", "5e-05"], r"result ([\d.]+)", 5e-5),
        (["3.9", "3.25"], r"result (\d+)", 3.25),
        (["2.5 ms", "10.1 ms"], r"(\d+) ms", 2.5),
        (["2", "-3"], r"(\d+)", -3),
        (["12,345", "11,999"], r"(\d+),", 11),
    ],
)
def test_a_pattern_that_takes_part_of_a_figure_still_ranks_it_rightly(figures, pattern, best):
    result = tune(figures, pattern)
    assert (result["best_value"], result["failed_trials"]) == (pytest.approx(best), 0)


@pytest.mark.parametrize(
    ("figures", "metric", "message"),
    [
        (["850", "5,933"], {"pattern": r"result ([\d.]+)"}, "reads 5 out of 'result 5,933'"),
        (["850", "5,933"], {"pattern": r"(\d+)"}, "reads 933 out of"),
        (["0m50.1s", "1m10.0s"], {"pattern": r"([\d.]+)s"}, "reads 50.1 out of"),
        (["0,933", "1,250"], {}, "a comma marks decimals"),
        (["43ms"], {"max": 50}, "it means 50 s"),
        (["250 req/s"], {}, "Add goal"),
        (["250 tps"], {"pattern": r"(\d+)"}, "Add goal"),
    ],
)
def test_a_reading_that_has_two_meanings_stops_the_run(figures, metric, message):
    with pytest.raises(InputError, match=message):
        tune(figures, **metric)


def test_a_bound_in_the_base_unit_needs_no_unit():
    assert tune(["43ms", "20ms"], max=0.05)["bounds_met"]


def test_a_unit_that_a_pattern_always_leaves_out_is_no_fault_unless_a_bound_has_one():
    assert tune(["850ms", "300ms"], r"([\d.]+)ms", max=500)["best_value"] == 300
    with pytest.raises(RunError, match="m is 850, but its bound is in s"):
        tune(["850ms"], r"([\d.]+)ms", max="500ms")
