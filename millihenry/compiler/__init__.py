"""From an FX graph to optimised IR, and the driver that takes it on to running code."""
