"""From FX graphs to FX graphs."""
