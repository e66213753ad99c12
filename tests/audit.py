"""Checks each graph that the cache serves without tracing against a fresh trace of it."""

import json

import torch

from millihenry.compiler.driver import compile_cache, trace_cache
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.frontend.stages import Stages
from millihenry.compiler.frontend.torch_private import copy_of

hits = []  # the keys that were checked


def audited(module, inputs, options, usual=compile_cache.compile_graph):
    text = None if options.experimental else trace_cache.describe(module, inputs)
    if text and (stored := trace_cache.load(key := compile_cache._key(options, text))):
        fresh = capture(copy_of(module), inputs, Stages(module, options), lambda graph: None).plain
        assert fresh, "a graph that is not plain was served as one"
        assert _as_json(stored) == _as_json(fresh), "the cache is stale"
        torch.testing.assert_close(_constants(stored), _constants(fresh), rtol=0, atol=0, equal_nan=True)
        hits.append(key)
    return usual(module, inputs, options)


def _as_json(plain):
    return json.dumps(trace_cache.details_of(plain))


def _constants(plain):
    return [list(graph.constants) for graph in (plain.forward, plain.backward) if graph]
