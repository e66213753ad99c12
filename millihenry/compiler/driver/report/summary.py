"""What the compiler made of a function."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from millihenry.codegen.host import Launch
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.report.decisions import decisions
from millihenry.compiler.driver.report.html import page
from millihenry.compiler.driver.report.ranking import HEADER, Entry, entries, ranked, table_rows
from millihenry.compiler.driver.timing import Timing, fallback_calls
from millihenry.ir.program import Program, calls_in, count_checks
from millihenry.ir.text.printer import to_text
from millihenry.runtime.archive import write_atomically

_AS_THEY_ARE = "externs fallbacks graph_breaks checks checks_proved temp_bytes ir contractions cuda_graphs"
_NOTHING = "Nothing was compiled. To have a function that has already run compile again, call torch.compiler.reset()."


@dataclass(eq=False)
class Graph:
    """One program of a report. Nothing is worked out until it is asked for."""

    compile: Callable[[], Compiled]
    capture: Callable[[], str] | None = None  # whether it is a CUDA graph, under that option
    timings: Mapping[Hashable, Timing] = field(default_factory=dict)  # of kernels and of calls

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.compile()

    @functools.cached_property
    def contractions(self) -> list[str]:
        return decisions(self.compiled.steps)


class Report:
    """What the compiler made of some graphs, backward ones included. Printed, it is a table."""

    def __init__(self, graphs: Sequence[Graph], breaks: Callable[[], list[str]] = list) -> None:
        self._graphs, self._breaks = graphs, breaks  # which grow while `observe` is open

    @property
    def graphs(self) -> list[Compiled]:
        return [graph.compiled for graph in self._graphs]

    @property
    def kernels(self) -> list[Launch]:
        """The generated kernels in launch order, each with `name`, `source` and `bytes_moved`."""
        return [launch for graph in self.graphs for launch in graph.launches]

    @property
    def ranking(self) -> list[Entry]:
        """The kernels and the fallbacks, by the time that they lose against their floor."""
        return ranked(each for graph in self._graphs for each in entries(graph.compiled, graph.timings))

    @property
    def externs(self) -> list[str]:
        """The calls that are left to a library, or to the user's own operators and kernels, by design."""
        return [call.callee for program in self.programs for call in calls_in(program) if call.role == "library"]

    @property
    def fallbacks(self) -> list[str]:
        """The operators that ran through ATen for want of a lowering."""
        return [name for graph in self.graphs for name in fallbacks_of(graph)]

    @property
    def graph_breaks(self) -> list[str]:
        """Where and why code was left to eager."""
        return self._breaks()

    @property
    def checks(self) -> int:
        """How many bounds checks remain."""
        return sum(map(count_checks, self.programs))

    @property
    def checks_proved(self) -> int:
        """How many bounds checks were removed by proof."""
        return max(sum(count_checks(graph.lowered) for graph in self.graphs) - self.checks, 0)

    @property
    def temp_bytes(self) -> int:
        """The peak size of the buffers that are neither inputs nor outputs, with a fallback's own if it was timed."""
        inside = ([0, *(timing.workspace for timing in graph.timings.values())] for graph in self._graphs)
        return max((graph.temp_bytes + max(own) for graph, own in zip(self.graphs, inside, strict=True)), default=0)

    @property
    def programs(self) -> list[Program]:
        """The final IR of each graph."""
        return [graph.optimised for graph in self.graphs]

    @property
    def ir(self) -> str:
        """The programs, as text."""
        return "\n".join(map(to_text, self.programs))

    @property
    def contractions(self) -> list[str]:
        """For each matrix product, who computes it and why, with its FLOPs and estimated times."""
        return [line for graph in self._graphs for line in graph.contractions]

    @property
    def cuda_graphs(self) -> list[str]:
        """With that option, whether each graph was captured, or why not."""
        return [graph.capture() for graph in self._graphs if graph.capture]

    def summary(self) -> dict[str, str]:
        is_timed = any(graph.timings for graph in self._graphs)
        rows = {
            "times": "measured" if is_timed else "estimated; on a GPU, timed=True measures them",
            "externs": tally(self.externs),
            "fallbacks": tally(self.fallbacks),
            "graph breaks": "\n".join(self.graph_breaks) or "none",
            "bounds checks": f"{self.checks} left, {self.checks_proved} proved",
            "temporaries": f"{self.temp_bytes:,} bytes",
        }
        if self.fallbacks and not is_timed:
            rows["temporaries"] += ", and what the fallbacks allocate for themselves"
        counted = (f"{line} (x{n})" if n > 1 else line for line, n in collections.Counter(self.contractions).items())
        optional = {"contractions": "\n".join(counted), "CUDA graphs": "\n".join(self.cuda_graphs)}
        return rows | {name: text for name, text in optional.items() if text}

    def to_json(self) -> str:
        kernels = [{"name": k.name, "source": k.source, "bytes_moved": k.bytes_moved} for k in self.kernels]
        ranking = [dataclasses.asdict(entry) | {"lost": entry.lost} for entry in self.ranking]
        members = {name: getattr(self, name) for name in _AS_THEY_ARE.split()}
        return json.dumps({"kernels": kernels, "ranking": ranking, **members}, indent=2)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page. Each kernel is assembled, to count its registers."""
        timings = [graph.timings for graph in self._graphs]
        text = page(self.graphs, self.summary(), self.ranking, timings)
        write_atomically(path, text.encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        rows = [HEADER, *table_rows(self.ranking)]
        first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([name.ljust(first), *map(str.rjust, row, widths), line]) for name, *row, line in rows]
        notes = (f"{name:<15}" + text.replace("\n", "\n" + " " * 15) for name, text in self.summary().items())
        return "\n".join([*map(str.rstrip, table if self._graphs else [_NOTHING]), "", *notes])


def fallbacks_of(graph: Compiled) -> list[str]:
    return [call.callee for call in fallback_calls(graph.optimised)]


def tally(names: Sequence[str]) -> str:
    counts = collections.Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts) or "none"
