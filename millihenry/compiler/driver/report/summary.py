"""What the compiler made of a function."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from millihenry.codegen.host import Launch
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.report.decisions import decisions
from millihenry.compiler.driver.report.html import page
from millihenry.compiler.driver.timing import Timing
from millihenry.ir.program import Call, count_checks, statements
from millihenry.ir.text.printer import to_text
from millihenry.runtime.archive import write_atomically
from millihenry.runtime.artifact import Kernel


@dataclass(frozen=True, repr=False)
class Report:
    """It covers every graph that ran, backward ones included. Printed, it is a table.

    kernels: the generated kernels in launch order, each with `name`, `source` and `bytes_moved`.
    externs: the calls that are left to a library, or to the user's own operators and kernels, by design.
    fallbacks: the operators that ran through ATen for want of a lowering.
    graph_breaks: where and why Dynamo left code to eager.
    checks, checks_proved: how many bounds checks remain, and how many were removed by proof.
    temp_bytes: the peak size of the buffers that are neither inputs nor outputs.
    ir: the final IR, as text.
    contractions: for each matrix product, who computes it and why, with its FLOPs and estimated times.
    cuda_graphs: with that option, whether each graph was captured, or why not.
    """

    kernels: list[Launch]
    externs: list[str]
    fallbacks: list[str]
    graph_breaks: list[str]
    checks: int
    checks_proved: int
    temp_bytes: int
    ir: str
    contractions: list[str] = field(default_factory=list)
    cuda_graphs: list[str] = field(default_factory=list)
    graphs: Sequence[Compiled] = ()
    timings: Mapping[Kernel, Timing] = field(default_factory=dict)

    @staticmethod
    def of(graphs: Sequence[Compiled], **others: Any) -> Report:
        calls = [s for graph in graphs for s in statements(graph.optimised) if isinstance(s, Call)]
        checks = sum(count_checks(graph.optimised) for graph in graphs)
        report = Report(
            kernels=[launch for graph in graphs for launch in graph.launches],
            externs=[call.callee for call in calls if call.role == "library"],
            fallbacks=[call.callee for call in calls if call.role == "fallback"],
            graph_breaks=[],
            checks=checks,
            checks_proved=max(sum(count_checks(graph.lowered) for graph in graphs) - checks, 0),
            temp_bytes=max((graph.temp_bytes for graph in graphs), default=0),
            ir="\n".join(to_text(graph.optimised) for graph in graphs),
            contractions=[line for graph in graphs for line in decisions(graph.steps)],
            graphs=graphs,
        )
        return dataclasses.replace(report, **others)

    def summary(self) -> dict[str, str]:
        rows = {
            "externs": _tally(self.externs),
            "fallbacks": _tally(self.fallbacks),
            "graph breaks": "\n".join(self.graph_breaks) or "none",
            "bounds checks": f"{self.checks} left, {self.checks_proved} proved",
            "temporaries": f"{self.temp_bytes:,} bytes",
        }
        counted = (f"{line} (x{n})" if n > 1 else line for line, n in collections.Counter(self.contractions).items())
        optional = {"contractions": "\n".join(counted), "CUDA graphs": "\n".join(self.cuda_graphs)}
        return rows | {name: text for name, text in optional.items() if text}

    def to_json(self) -> str:
        kernels = [{"name": k.name, "source": k.source, "bytes_moved": k.bytes_moved} for k in self.kernels]
        fields = {key: value for key, value in vars(self).items() if key not in ("graphs", "timings")}
        return json.dumps(fields | {"kernels": kernels}, indent=2)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page. Each kernel is assembled, to count its registers."""
        write_atomically(path, page(self.graphs, self.summary(), self.timings).encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        rows = [("kernel", "bytes moved"), *((kernel.name, f"{kernel.bytes_moved:,}") for kernel in self.kernels)]
        rows.append((f"total of {len(self.kernels)}", f"{sum(kernel.bytes_moved for kernel in self.kernels):,}"))
        left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = [f"{name:<{left}}  {moved:>{right}}" for name, moved in rows]
        notes = (f"{name:<15}" + text.replace("\n", "\n" + " " * 15) for name, text in self.summary().items())
        return "\n".join([*table, "", *notes])


def _tally(names: Sequence[str]) -> str:
    counts = collections.Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts) or "none"
