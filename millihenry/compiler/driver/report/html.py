"""A report as one HTML file, with no script and nothing to fetch. Every name from a model goes through `escape`."""

import difflib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from html import escape

from millihenry.codegen.build import Inspection, inspect, on_threads
from millihenry.codegen.host import Launch
from millihenry.compiler.driver.pipeline import Compiled, Step
from millihenry.compiler.driver.report.ranking import HEADER, Entry, of_launch, table_rows
from millihenry.compiler.driver.timing import Timing
from millihenry.compiler.passes.fusion.fuse import why_apart
from millihenry.ir.access import bytes_moved
from millihenry.ir.dataflow import dependences
from millihenry.ir.program import Call, Nest, count_checks, statements
from millihenry.ir.text.printer import to_text
from millihenry.runtime import versions
from millihenry.runtime.artifact import Build, Kernel

ROW, ARCS, BOX, BAR = 26, 110, 470, 240  # pixels
LONGEST_LABEL = 56
LONGEST_DIFFERENCE = 400  # lines

Timings = Mapping[Hashable, Timing]

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>millihenry report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 960px; margin: 2em auto; }
h2 { border-bottom: 2px solid #1c2430; margin-top: 1.6em } h3 { margin: 1.3em 0 .4em }
table { border-collapse: collapse; width: 100% } summary { cursor: pointer; color: #1859b0 }
th, td { text-align: left; vertical-align: top; padding: .25em .6em; border-bottom: 1px solid #dde2e8 }
td { overflow-wrap: anywhere } .summary td { white-space: pre-line } th { white-space: nowrap }
.passes td:not(:last-child) { white-space: nowrap } .passes td:last-child { width: 100%; max-width: 0 }
.ranking td:not(:first-child) { white-space: nowrap }
pre, code, svg text { font: 12.5px/1.4 ui-monospace, monospace }
pre { background: #f4f6f8; padding: .7em; overflow: auto }
article { border-left: 3px solid #1859b0; padding: 0 .9em; margin: .9em 0 } article p { margin: .15em 0 }
article:target { background: #fff8dc } .note { color: #5b6675 } svg { max-width: 100% }
path { fill: none; stroke: #8794a5 } .kernel rect { fill: #d9e8fc } .kernel .bar { fill: #1859b0 }
.library rect { fill: #e2f2df } .fallback rect { fill: #fcdcd5 } .host rect { fill: #eceff2 }
</style>
<h1>millihenry report</h1>"""


def page(
    graphs: Sequence[Compiled], notes: Mapping[str, str], ranking: Sequence[Entry], timings: Sequence[Timings]
) -> str:
    launches = [launch for graph in graphs for launch in graph.launches]
    capability = next((versions.capability(graph.device) for graph in graphs if graph.device.type == "cuda"), 90)
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    inspections = on_threads(lambda kernel: inspect(Build(kernel, capability, True)), kernels)
    moved = sum(launch.bytes_moved for launch in launches)
    summary = {"kernels": f"{len(launches)} launches, which move {moved:,} bytes", **notes}
    rows = "".join(f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in summary.items())
    parts = [
        _HEAD,
        f'<table class="summary">{rows}</table>',
        f'<p class="note">Registers are for sm_{capability}.</p>',
        "<h2>Where time is lost</h2>",
        _table(HEADER, ([*map(escape, row)] for row in table_rows(ranking)), "ranking"),
    ]
    for number, graph in enumerate(graphs, 1):
        parts += [f"<h2>Graph {number} of {len(graphs)}</h2>"]
        parts += _graph(graph, f"g{number}", inspections, timings[number - 1])
    return "\n".join([*parts, "</html>", ""])


def _graph(graph: Compiled, prefix: str, inspections: Mapping[Kernel, Inspection], timings: Timings) -> Iterator[str]:
    program, launches = graph.optimised, graph.launches
    edges = sorted(dependences(program).edges)
    labels, launch_of, after = [], {}, 0  # the host also launches copies, and the nests of nested programs
    for position, statement in enumerate(program.body):
        if isinstance(statement, Nest):
            own = next((n for n in range(after, len(launches)) if launches[n].origins is statement.origins), None)
            if own is not None:
                launch_of[position], after = own, own + 1
            labels.append("nothing to launch" if own is None else f"{own + 1}. {launches[own].name}")
        else:
            labels.append(statement.callee)
    yield '<p class="note">Top to bottom; arcs are dependences. Kernels are blue, libraries green, fallbacks red.</p>'
    yield _picture(graph, labels, edges, launch_of, prefix)
    yield "<h3>Kernels</h3>"
    for number, launch in enumerate(launches):
        yield _kernel(launch, number, prefix, inspections[launch.kernel], timings.get(launch.kernel))
    yield "<h3>Why neighbours were not fused</h3>"
    pairs = sorted({*edges, *itertools.pairwise(launch_of)})
    reasons = [(labels[a], labels[b], why) for a, b in pairs if (why := _why_apart(graph, a, b))]
    yield (
        _table(["first", "second", "why"], ([*map(escape, row)] for row in reasons))
        if reasons
        else "<p>There are none.</p>"
    )
    yield "<h3>Passes</h3>"
    yield _table(["pass", "time", "nests", "bytes moved", "checks", "change"], _passes(graph.steps), "passes")
    yield _folded("Final IR", to_text(program)) + _folded("Host program", graph.artifact.host)


def _why_apart(graph: Compiled, first: int, second: int) -> str | None:
    pair = graph.optimised.body[first], graph.optimised.body[second]
    if isinstance(pair[0], Nest) and isinstance(pair[1], Nest):
        fused = any(step.name == "fuse" for step in graph.steps)
        return why_apart(graph.optimised, pair[0], pair[1]) if fused else "the pass fuse did not run"
    call, *other = (each for each in pair if isinstance(each, Call))
    reasons = {"library": "is left to its library", "fallback": "has no lowering", "host": "runs on the host"}
    return None if other else f"{call.callee} {reasons[call.role]}"


def _picture(
    graph: Compiled, labels: Sequence[str], edges: Iterable[tuple[int, int]], launch_of: Mapping[int, int], prefix: str
) -> str:
    most = max([1, *(launch.bytes_moved for launch in graph.launches)])
    shapes = []
    for a, b in edges:
        left, top, bottom = ARCS - min(14 * (b - a) ** 0.75, 1.3 * ARCS), (a + 0.55) * ROW, (b + 0.3) * ROW
        shapes.append(f'<path d="M{ARCS} {top:.0f}C{left:.0f} {top:.0f} {left:.0f} {bottom:.0f} {ARCS} {bottom:.0f}"/>')
    for position, (statement, label) in enumerate(zip(graph.optimised.body, labels, strict=True)):
        short = label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
        box = f'<title>{escape(label)}</title><rect width="{BOX}" height="{ROW - 4}" rx="4"/>'
        box += f'<text x="8" y="15">{escape(short)}</text>'
        if position in launch_of:
            moved = graph.launches[launch_of[position]].bytes_moved
            width = 1 + BAR * moved // most
            box += f'<rect class="bar" x="{BOX + 8}" y="6" width="{width}" height="10"/>'
            box += f'<text x="{BOX + width + 14}" y="15">{moved:,} B</text>'
            box = f'<a href="#{prefix}k{launch_of[position]}">{box}</a>'
        kind = statement.role if isinstance(statement, Call) else "kernel"
        shapes.append(f'<g class="{kind}" transform="translate({ARCS} {position * ROW})">{box}</g>')
    size = f'viewBox="0 0 960 {len(labels) * ROW}" width="960"'
    return f'<svg {size} role="img" aria-label="the kernel graph">{"".join(shapes)}</svg>'


def _kernel(launch: Launch, number: int, prefix: str, built: Inspection, timing: Timing | None) -> str:
    facts = [
        f"{launch.bytes_moved:,} bytes moved",
        f"{built.registers} registers",
        f"{32 * launch.kernel.warps} threads",
    ]
    facts += [f"{built.spill_bytes} bytes spilled"] * bool(built.spill_bytes)
    if timing:
        floor = max(of_launch(launch, timing).floor, 1e-3)
        facts.append(
            f"{timing.microseconds:.1f} µs, {timing.microseconds / floor:.2f} times the floor of {floor:.1f} µs"
        )
    lines = "".join(
        f"<p><code>{escape(line)}</code></p>" for line in dict.fromkeys(o.line for o in launch.origins) if line
    )
    heading = f'<p><b>{number + 1}. {escape(launch.name)}</b></p><p class="note">{" · ".join(facts)}</p>'
    return f'<article id="{prefix}k{number}">{heading}{lines}{_folded("Triton source", launch.source)}</article>'


def _passes(steps: Sequence[Step]) -> Iterator[list[str]]:
    before: list[str] = []
    for step in steps:
        nests = [each for each in statements(step.program) if isinstance(each, Nest)]
        after = to_text(step.program).splitlines()
        changes = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
        added, removed = (sum(line.startswith(sign) for line in changes) for sign in "+-")
        shown = "\n".join(changes[:LONGEST_DIFFERENCE] + ["…"] * (len(changes) > LONGEST_DIFFERENCE))
        figures = (
            f"{1e3 * step.seconds:.1f} ms",
            len(nests),
            f"{sum(map(bytes_moved, nests)):,}",
            count_checks(step.program),
        )
        yield [
            escape(step.name),
            *map(str, figures),
            _folded(f"+{added} −{removed} lines", shown) if changes else "none",
        ]
        before = after


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary><pre>{escape(text)}</pre></details>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<table class="{style}"><tr>{"".join(f"<th>{name}</th>" for name in header)}</tr>\n{body}</table>'
