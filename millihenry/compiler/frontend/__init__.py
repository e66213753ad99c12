"""From PyTorch's graphs to programs. No other package sees FX, Dynamo or AOTAutograd."""
