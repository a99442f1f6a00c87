"""The `race` fixture, and the table that ends a run."""

import platform
from importlib.metadata import version

import pytest
import torch
from tabulate import tabulate

from bench.harness import DEVICE, GPU, Timing, ceilings, check_agreement, finished, seconds
from fastenc.testing.contract import tf32

_rows = []


def pytest_addoption(parser):
    parser.addoption(
        "--compiled", action="store_true", help="also race upstream under torch.compile (slow to start)"
    )
    parser.addoption("--seconds", type=float, default=6, help="roughly how long to time each workload")


@pytest.fixture(params=["fp32", "bf16"])
def precision(request):
    """PyTorch's defaults, or bf16 autocast, without gradients."""
    torch.manual_seed(0)
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=request.param == "bf16")
    with torch.no_grad(), autocast, tf32(convolutions=True, matmuls=False):
        yield request.param


@pytest.fixture
def race(benchmark, precision, request):
    """`race(ours, upstream, ...)` times calls that take no arguments.

    `peers` adds named contenders. `flops` and `traffic` (bytes) are what the job needs, and give its floor.
    `compare=False` is for contenders whose outputs differ by design; the caller then checks ours itself.
    """

    def run(
        ours,
        upstream,
        *,
        peers=None,
        flops=0,
        traffic=0,
        compare=True,
        compiles=True,
        rounds=None,
        extra=None,
    ):
        others = {"upstream": upstream, **(peers or {})}
        if compiles and request.config.getoption("compiled"):
            torch.compiler.reset()
            others["compiled"] = torch.compile(upstream, mode="max-autotune" if GPU else None)
        ours, others = finished(ours), {name: finished(call) for name, call in others.items()}
        expected = ours()
        for call in others.values():
            result = call()
            if compare:
                check_agreement(expected, result, precision)
        limits = {
            name: limit
            for name, limit in ceilings(precision).items()
            if (flops if name == "gemm" else traffic)
        }
        samples = {name: [] for name in (*others, *limits)}

        def run_others():
            with torch.autocast(DEVICE.type, enabled=False):
                # On the CPU a ceiling takes longer than a small job, and would flush its cache every round.
                for name, (call, _) in limits.items():
                    if len(samples[name]) < 9:
                        samples[name].append(seconds(finished(call)))
            for name, call in others.items():
                samples[name].append(seconds(call))

        one_round = seconds(run_others) + seconds(ours)
        rounds = rounds or max(3, min(200, int(request.config.getoption("seconds") / one_round)))
        benchmark.pedantic(ours, setup=run_others, rounds=rounds)
        if benchmark.disabled:
            return
        timings = {name: Timing.of(values[1:]) for name, values in samples.items()}
        timings["fastenc"] = Timing.of(benchmark.stats.stats.data)
        needs = {"gemm": flops, "copy": traffic}
        floor = max(
            (needs[name] / amount * timings[name].median for name, (_, amount) in limits.items()), default=0
        )
        benchmark.extra_info.update(
            {name: timing._asdict() for name, timing in timings.items()}, floor=floor, **extra or {}
        )
        _rows.extend(
            _table_rows(request.node.name.removeprefix("test_"), timings, others, floor, extra or {})
        )

    return run


def _table_rows(name, timings, others, floor, extra):
    def shown(timing):
        return f"{1000 * timing.median:.4g} ±{timing.spread:.0%}"

    ours = timings["fastenc"]
    notes = ", ".join(f"{key} {value:.4g}" for key, value in extra.items())
    start = [name, shown(ours), f"{1000 * ours.p99:.4g}", f"{ours.median / floor:.2f}x" if floor else ""]
    for peer in others:
        yield [*start, peer, shown(timings[peer]), f"{timings[peer].median / ours.median:.2f}x", notes]
        start, notes = [""] * 4, ""


def _hardware():
    name = (
        torch.cuda.get_device_name()
        if GPU
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    return f"{name}; torch {version('torch')}"


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info["fastenc"] = _hardware()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if _rows:
        headers = "workload", "fastenc, ms", "p99", "over floor", "peer", "peer, ms", "speed-up", ""
        terminalreporter.section(_hardware())
        terminalreporter.write_line(tabulate(_rows, headers, disable_numparse=True))
