"""Splitting off the backward, and joining it to its forward at each call."""
