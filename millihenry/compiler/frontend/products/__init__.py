"""Rewrites of the graph around products that are far larger than their factors, as attention's scores are."""
