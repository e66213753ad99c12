"""A fuzzed program with its inputs and settings: how it is written as a script, run, and shrunk."""

import contextlib
import linecache
import re
from dataclasses import dataclass, replace

from tests.fuzz.oracle import Unusable

HEADER = """\
import torch
import torch.nn.functional as F

from millihenry import Target, associative_scan, jagged
from tests.fuzz.oracle import any_tiling, compare, data, distinct, indices, offsets, recurrence
from tests.fuzz.sequences import Call, compare_sequence

scale = 2.5
"""


def names_in(text):
    return re.findall(r"\b[xv]\d+\b", text)


@dataclass(frozen=True)
class Case:
    inputs: dict  # for each name, the expression that makes it in each call
    lines: tuple
    outputs: tuple
    rounded: frozenset  # of names
    settings: dict  # keywords of `compare`
    spoiled: tuple | None  # an input, and an expression for it with a bad index
    stand_ins: dict  # for a line's variable, expressions for an input like it
    sequence: tuple = ()  # of `Call`s, which name inputs where a script has their positions

    def script(self):
        used = names_in(" ".join((*self.lines, *self.outputs)))
        inputs = {name: texts for name, texts in self.inputs.items() if name in used}
        settings = dict(self.settings)
        labelled = [
            (f"{role} {n}", x) for role, xs in [("input", inputs), ("output", self.outputs)] for n, x in enumerate(xs)
        ]
        if rounded := [label for label, name in labelled if name in self.rounded]:
            settings["rounded"] = rounded
        if self.spoiled and self.spoiled[0] in inputs:
            texts = (self.spoiled[1] if name == self.spoiled[0] else texts[0] for name, texts in inputs.items())
            settings["bad"] = f"[{', '.join(texts)}]"
        arguments = ["program", "calls", *(f"{name}={value}" for name, value in settings.items())]
        if self.sequence:
            arguments.insert(2, str([call.among(list(inputs)) for call in self.sequence]))
        return "\n".join(
            [
                HEADER + "\n",
                f"def program({', '.join([*inputs, *['scale'] * bool(self.sequence)])}):",
                *(f"    {line}" for line in self.lines),
                f"    return [{', '.join(self.outputs)}]\n\n",
                "calls = [",
                *(f"    [{', '.join(texts)}]," for texts in zip(*inputs.values(), strict=True)),
                "]",
                f"compare{'_sequence' * bool(self.sequence)}({', '.join(arguments)})\n",
            ]
        )

    def __repr__(self):
        return self.script()

    def run(self):
        """Raises `Unusable`, or whatever shows a fault."""
        source, file = self.script(), "<fuzzed program>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), {"__name__": "fuzzed"})

    def fault(self):
        try:
            with contextlib.suppress(Unusable):
                self.run()
        except Exception as error:
            return error
        return None

    def live(self):
        """Without the lines that neither an output nor a mutation needs."""
        needed, lines = set(self.outputs), []
        for line in reversed(self.lines):
            if not re.match(r"v\d+ = ", line) or names_in(line)[0] in needed:
                needed.update(names_in(line))
                lines.insert(0, line)
        return replace(self, lines=tuple(lines))

    def without(self, setting):
        return replace(self, settings={name: value for name, value in self.settings.items() if name != setting})

    def simpler(self):
        """Cases with one thing less, each after a name for that change. Those that save most time come first."""
        yield from ((name, self.without(name)) for name in ("audit", "grad", "dynamic") if name in self.settings)
        for call in self.sequence if len(self.sequence) > 1 else ():
            yield id(call), replace(self, sequence=tuple(other for other in self.sequence if other is not call))
        if len(next(iter(self.inputs.values()))) > 1 and not self.sequence:
            for call in (0, 1):
                inputs, stand_ins = ({k: [v[call]] for k, v in d.items()} for d in (self.inputs, self.stand_ins))
                yield call, replace(self, inputs=inputs, stand_ins=stand_ins)
        for name in self.outputs if len(self.outputs) > 1 else ():
            yield ("output", name), replace(self, outputs=tuple(other for other in self.outputs if other != name))
        for line in reversed(self.lines):
            others, (name, *operands) = tuple(other for other in self.lines if other is not line), names_in(line)
            if not line.startswith(f"{name} = "):
                yield line, replace(self, lines=others)
            elif name in names_in(" ".join(others)):
                yield ("input", name), replace(self, lines=others, inputs=self.inputs | {name: self.stand_ins[name]})
            else:
                outputs = dict.fromkeys(x for x in (*self.outputs, *operands) if x != name)
                yield line, replace(self, lines=others, outputs=tuple(outputs))
        yield from (
            (name, self.without(name))
            for name in ("tiling", "passes", "target", "contractions", "overlap")
            if name in self.settings
        )
        passes = self.settings.get("passes", "").strip("'").split()
        for name in dict.fromkeys(passes):
            fewer = " ".join(other for other in passes if other != name)
            yield name, replace(self, settings=self.settings | {"passes": repr(fewer)})

    def shrunk(self, fault):
        """A smaller case that fails in the same way, and its fault.

        Hypothesis would shrink the random choices, at hundreds of compiles. Trying each change once takes a few dozen.
        """
        best, tried = self, set()
        while untried := next((pair for pair in best.simpler() if pair[0] not in tried), None):
            tried.add(untried[0])
            if type(found := (case := untried[1].live()).fault()) is type(fault):
                best, fault = case, found
        return best, fault
