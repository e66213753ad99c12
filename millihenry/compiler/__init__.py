"""From an FX graph to optimised IR, and the driver that takes it on to running code."""

import millihenry.runtime  # noqa: F401  (refuses an unsupported version of PyTorch before anything relies on it)
