"""In-place writes, and inputs that share memory."""
