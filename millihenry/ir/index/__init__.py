"""Indices: their atoms, their ranges and their arithmetic."""
