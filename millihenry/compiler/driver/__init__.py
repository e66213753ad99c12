"""The ways in, and what surrounds a compilation: options, caches, tuning, diagnostics and reports."""
