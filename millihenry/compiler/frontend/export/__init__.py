"""From a model to one program, through `torch.export`."""
