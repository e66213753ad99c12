"""Random programs, each with its inputs and the options to compile it with."""

import itertools
import re
from dataclasses import replace
from random import Random

from millihenry.compiler.passes import default_passes
from tests.fuzz.case import Case, names_in
from tests.fuzz.draft import Draft
from tests.fuzz.sequences import random_calls
from tests.fuzz.steps import STEPS, mutate, scaled, update

SMALL = [2, 2, 3, 3, 4, 4, 5, 6, 7]
# A target, sizes around its blocks and rows, and the most elements that keep Triton's interpreter quick on it.
MACHINES = [
    (None, [8, 13, 31, 32, 33, 64, 127, 257, 1023, 1024, 1025, 2049], 12000),
    ("Target(processors=4, block=8, row=32)", [8, 9, 12, 15, 16, 17, 31, 32, 33, 67], 500),
    ("Target(processors=4, block=8, row=32, launch_seconds=1e-9)", [8, 9, 13, 16, 33, 40, 64, 129], 500),
    ("Target(processors=1, block=4, row=64)", [8, 9, 11, 12, 16, 17, 37], 300),
    ("Target(processors=8, block=16, row=64, launch_seconds=1e-9, l2_bytes=1)", [3, 8, 17, 65, 131, 260], 3000),
    ("Target(processors=2, block=64, row=256)", [8, 13, 31, 32, 33, 63, 64, 65, 131, 257, 523], 3000),
]


def generate(random, steps=STEPS):
    target, large, most = random.choice(MACHINES)
    dynamic, grad = random.random() < 0.2, random.random() < 0.25
    sizes = [random.choice(SMALL), random.choice(SMALL + [1, 1]), random.choice(large), random.choice(large + SMALL)]
    sizes += [0] * (random.random() < 0.07)
    later = {n: n if n < 2 else max(n + random.choice([1, 2, 4, n, -1]), 2) for n in sizes}
    sizes = [(n, later[n]) if dynamic else (n,) for n in sizes]
    draft = Draft(random, sizes, most, grad, special=not grad and random.random() < 0.2)
    favourites = random.choices(steps, k=random.choice([2, 3, 5, 99]))  # a narrow choice makes rare pairs meet
    for _ in range(random.choice([2, 3, 4, 5, 6, 7, 12])):
        while not draft.attempt(random.choice(favourites if draft.chance(0.7) else STEPS)):
            pass
    settings = {"grad": grad, "dynamic": dynamic, "target": target, "passes": _passes(random)}
    settings["tiling"] = random.random() < 0.3 and f"any_tiling({random.randrange(100)})"
    settings["contractions"] = random.choice([None, "'generated'", "'generated'", "'auto'"])
    settings["audit"] = (drawn := random.random()) < 0.06
    settings["overlap"] = drawn < 0.03 or drawn > 0.7
    return _case(draft, {name: value for name, value in settings.items() if value})


def generate_sequence(random, steps=STEPS):
    """Small, since it is compiled several times."""
    grad, varies = random.random() < 0.3, random.random() < 0.5
    sizes = [(n, n + random.choice([1, 2, n]))[: 1 + varies] for n in random.choices(SMALL + [9, 16], k=2)]
    draft = Draft(random, sizes, 300, grad, special=False)
    for _ in range(random.choice([1, 2, 3, 4])):
        while not draft.attempt(random.choice(random.choice([steps, [scaled, scaled, update, mutate]]))):
            pass
    data = [draft.variables[name] for name, texts in draft.inputs.items() if texts[0].startswith("data")]
    pairs = [(x.name, y.name) for x, y in itertools.permutations(data, 2) if x.dtype == y.dtype]
    settings = {"grad": grad, "dynamic": random.random() < 0.15}
    case = _case(draft, {name: value for name, value in settings.items() if value})
    return replace(case, spoiled=None, sequence=tuple(random_calls(random, 1 + varies, pairs)))


def _passes(random):
    """Mostly None, for the default ones. Otherwise some are left out, or some run again in other places."""
    names, roll = [step.__name__ for step in default_passes()], random.random()
    if roll < 0.2:
        dropped = random.sample(names, random.choice([1, 1, 2, 4, len(names)]))
        return repr(" ".join(name for name in names if name not in dropped))
    if roll < 0.3:
        for name in random.sample(names, random.choice([2, 4, 8])):
            names.insert(random.randint(0, len(names)), name)
        return repr(" ".join(names))
    return None


def _case(draft, settings):
    read = {name for line in draft.lines for name in names_in(re.sub(r"^v\d+ = ", "", line))}
    made = [x for x in draft.variables.values() if x.name not in draft.inputs]
    indexing = [(name, texts[0]) for name, texts in draft.inputs.items() if texts[0].startswith("indices")]
    spoiled = None
    if indexing and draft.chance(0.4):
        name, text = draft.choice(*indexing)
        high = int(text.partition(", seed")[0].rpartition(" ")[2])
        spoiled = name, f"{text[:-1]}, first={draft.choice(high, high, -1, -high - 1, high + 999)})"
    return Case(
        inputs=draft.inputs,
        lines=tuple(draft.lines),
        outputs=tuple(x.name for x in made if x.name not in read or draft.chance(0.12)),
        rounded=frozenset(x.name for x in draft.variables.values() if draft.is_rounded(x)),
        settings=settings,
        spoiled=spoiled,
        stand_ins={x.name: [f"data({list(t.shape)}, {t.dtype}, seed=0)" for t in x.tensors] for x in made},
    )


def programs(seed, steps=STEPS, sequences=False, first=0):
    """An endless stream, in which the seed and its number decide each program. Most of each comes from `steps`."""
    make = generate_sequence if sequences else generate
    return (make(Random(f"{seed} {number}"), steps) for number in itertools.count(first))
