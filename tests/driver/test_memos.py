import gc
import weakref

import torch

from millihenry.ir import interning
from tests.support import DEVICE, compiled


def test_memos_let_go_of_programs_that_are_no_longer_used(monkeypatch):
    monkeypatch.setattr(interning, "KEPT", 10)
    function = compiled(lambda x: (x.softmax(1) * 1.2345).cumsum(0))
    function(torch.ones(37, 53, device=DEVICE))
    nests = [weakref.ref(nest) for graph in function.graphs.values() for nest in graph.optimised.nests]
    assert nests
    del function
    torch.compiler.reset()
    gc.collect()
    assert not any(nest() for nest in nests)
