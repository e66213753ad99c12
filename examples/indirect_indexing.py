"""Lookups through several tables become one kernel, and a bad index names its line."""

import torch

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"
PAGE = 16


def read_pages(cache, page_table, positions):
    pages = page_table.gather(1, positions // PAGE)
    return cache[pages, positions % PAGE]


cache = torch.randn(32, PAGE, 8, device=device)
page_table = torch.randperm(32, device=device).view(4, 8)
positions = torch.randint(8 * PAGE, (4, 20), device=device)

# `positions % PAGE` is proved to be in range, so only the two table lookups are checked.
print(millihenry.explain(read_pages, cache, page_table, positions))

compiled = torch.compile(read_pages, backend="millihenry", options={"bounds": "raise"})
assert torch.equal(compiled(cache, page_table, positions), read_pages(cache, page_table, positions))

positions[2, 5] = 1000
try:
    compiled(cache, page_table, positions)
except IndexError as error:
    print(f"\nIndexError: {error}")
