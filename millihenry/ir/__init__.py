"""The loop-level IR: immutable data that prints, parses, verifies and runs."""
