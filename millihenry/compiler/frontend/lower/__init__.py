"""The engine that turns each node of an FX graph into statements."""
