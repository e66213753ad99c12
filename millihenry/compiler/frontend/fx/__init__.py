"""Facts about FX graphs and their traced tensors."""
