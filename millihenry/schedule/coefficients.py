"""The numbers of the cost function that are fitted to timings. `millihenry calibrate` writes a file of them."""

import json
import math
import os
from pathlib import Path

VARIABLE = "MILLIHENRY_CALIBRATION"
BUILT_IN = Path(__file__).with_name("calibration.json")

Coefficients = dict[str, dict[str, float]]  # for kernels with dots, and for the others


def read(path: Path) -> Coefficients:
    usual = json.loads(BUILT_IN.read_bytes())
    try:
        given = json.loads(path.read_bytes())
        found = {kind: {name: float(given[kind][name]) for name in names} for kind, names in usual.items()}
        if not all(0 < number < math.inf for each in found.values() for number in each.values()):
            raise ValueError("each must be a positive number")
    except (OSError, ValueError, LookupError, TypeError) as error:
        advice = f"run `millihenry calibrate` again, or unset {VARIABLE}"
        raise ValueError(f"{path} does not hold this version's coefficients ({error!r}): {advice}") from None
    return found


COEFFICIENTS = read(Path(os.environ.get(VARIABLE) or BUILT_IN))
