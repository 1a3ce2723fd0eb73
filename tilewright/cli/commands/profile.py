"""`tilewright profile`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli import options
from tilewright.cli.feeds import InputOptions
from tilewright.cli.models import load_on, open_model
from tilewright.cli.remote import ServerOptions, target_on
from tilewright.cli.report import Report, size_text
from tilewright.errors import Error
from tilewright.progress import working
from tilewright.runtime.files.atomic import writing
from tilewright.runtime.program.work import MOST_THREADS

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.tools.profiling.profile import Profile, Row
    from tilewright.tools.profiling.roofline import Place

_NOISE_SECONDS = 1e-4
_TEAMS, _LIMITS_SHOWN = (16, 64), 5
_HEADINGS = ("ms", "share", "calls", "GFLOP/s", "GB/s", "roof", "bound", "kernel", "writes", "from")


def command(
    model: options.ModelOrLibrary,
    compiling: options.CompileOptions,
    inputs: InputOptions,
    server: ServerOptions,
    seconds: options.Seconds = 2.0,
    calls: Annotated[
        bool, typer.Option("--calls", help="Show a row for each call, not for each kernel.")
    ] = False,
    roofline: Annotated[bool, typer.Option(help="Measure this machine's peak speeds.")] = True,
    team: Annotated[
        list[int] | None,
        typer.Option(
            min=2,
            max=MOST_THREADS,
            help="Bound the speed-up on this many threads, and not on 16 and 64. Repeatable.",
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained page.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time each kernel, and compare it with this machine's roofline."""
    from tilewright.tools.profiling.listings import kernel_listings
    from tilewright.tools.profiling.page import html_page
    from tilewright.tools.profiling.profile import profile
    from tilewright.tools.profiling.trace import chrome_trace

    options.check_output(html, "--html writes a page")
    options.check_output(trace, "--trace writes JSON")
    with Report(as_json) as report, server.connected(report) as session:
        # Only the page needs the IR, and asking for it bypasses the compile cache.
        # Passes change the module in place, so the one that was imported ends up scheduled.
        seen: dict[str, ModuleOp] = {}
        keep = seen.__setitem__ if html else None
        lib = open_model(model, compiling, report, session, after_pass=keep)
        feeds = inputs.feeds(lib.inputs, compiling.shapes, report)
        machine = target_on(session, "cuda" if lib.device.kind == "cuda" else "llvm")
        placed = load_on(session, lib, model)
        place: Place = session.load_module if session else lambda probe: probe
        with working("measuring"):
            result = profile(
                placed, feeds, seconds, machine if roofline else None, place, team or _TEAMS
            )
        if trace and result.simulated:
            raise Error("a simulated GPU has no times to trace; leave out --trace")
        report.add(**asdict(result))
        _show(result, calls, report)
        _show_bounds(result, report)
        if trace:
            _write(trace, chrome_trace(result, str(model)), report)
        if html:
            with working(f"writing {html}"):
                listings = kernel_listings(lib.artifact, seen.get("import"))
            _write(
                html, html_page(result, str(model), lib.artifact.machine.target, listings), report
            )


def _write(path: Path, text: str, report: Report) -> None:
    with writing(path) as staged:
        staged.write_text(text, encoding="utf-8")
    report.wrote(path)


def _cells(row: Row) -> list[str]:
    def shown(value: float | None, scale: float, form: str) -> str:
        return "-" if value is None else format(value * scale, form)

    more = f" and {len(row.nodes) - 1} more" if len(row.nodes) > 1 else ""
    return [
        shown(row.seconds, 1e3, ".3f"),
        shown(row.share, 1, ".1%"),
        str(row.calls),
        shown(row.operations_per_second, 1e-9, ".1f"),
        shown(row.bytes_per_second, 1e-9, ".1f"),
        shown(row.of_roofline, 1, ".0%"),
        row.bound or "-",
        row.name,
        ", ".join(row.writes).replace(", ", ","),
        "".join(row.nodes[:1]) + more,
    ]


def _show(result: Profile, by_call: bool, report: Report) -> None:
    rows = (*(result.calls if by_call else result.kernels), result.total)
    report.table(">>>>>><<<<", [_HEADINGS, *map(_cells, rows)])
    memory = f"arena {size_text(result.arena_bytes)} of {size_text(result.footprint_bytes)} touched"
    if result.simulated:
        report.say(f"ran once on a simulated GPU, whose times mean nothing; {memory}")
    else:
        where = f"on {result.gpu}" if result.gpu else f"threads {result.threads}"
        report.say(f"medians of {result.runs} runs, {where}; {memory}")
    if limits := result.roofline:
        peaks = (f"{kind} {rate / 1e9:.1f} GFLOP/s" for kind, rate in limits.peaks.items())
        reads = (f"{rate / 1e9:.0f} on {size_text(size)}" for size, rate in limits.bandwidths)
        report.say(f"peak: {', '.join(peaks)}")
        report.say(f"reads in GB/s: {', '.join(reads)}")
    median, least = result.total.seconds or 0, result.total.least_seconds or 0
    if median > 1.5 * least + _NOISE_SECONDS:
        report.say(
            f"the machine was busy: the calls' best times add up to only {least * 1e3:.3f} ms"
        )
    if result.total.operations is None:
        report.say("the library does not record its operations; compile the model again for those")


def _show_bounds(result: Profile, report: Report) -> None:
    if not (bounds := result.total.speedup_bounds):
        return
    listed = ", ".join(f"{bound:.1f} on {n} threads" for n, bound in sorted(bounds.items()))
    report.say(f"speed-up at most {listed}; this is counted work, not a timing")
    rows = [
        (f"{x.speedup_bound:.1f}", f"{x.share:.1%}", f"{x.busiest_share:.1%}", x.name)
        for x in result.limits[:_LIMITS_SHOWN]
    ]
    if rows:
        headings = ("at most", "work on 1", f"work on {max(bounds)}", "limiting kernel")
        report.table(">>><", [headings, *rows])
