"""Every decision on how a nest runs on a GPU. Passes and code generation ask here, and never guess."""
