"""Writes out the fused attention kernels that are given a mask or a bias, which they would visit all of.

This comes after PyTorch has picked a kernel and has made the mask a bias, so a row that is hidden altogether keeps the
answer that eager gives it.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions.custom import fast_exp
from millihenry.compiler.frontend.fx.editing import traced
from millihenry.compiler.frontend.fx.origins import name_of
from millihenry.compiler.frontend.fx.storage import modules_in
from millihenry.compiler.frontend.products.large import LONGEST_SUM
from millihenry.compiler.frontend.products.wide_bmm import by_head, laid_out_as, wide_bmm
from millihenry.compiler.frontend.rewrites.attention import FUSED, arguments_of
from millihenry.ir.contraction import LEAST_GROWTH
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_OVERFLOWS = torch.finfo(torch.float32).min * math.log(2)  # below this, the CUDA kernels make a score -inf


def chooses_a_kernel(module: GraphModule) -> bool:
    """Whether `sdpa_kernel` is in force around Dynamo's graph, or anywhere in it."""
    flags = (
        getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in ("flash", "mem_efficient", "math", "cudnn")
    )
    targets = (node.target for each in modules_in(module) for node in each.graph.nodes)
    return not all(flags) or any("sdpa_kernel" in name_of(target) for target in targets)


def write_out_masked_attention(module: GraphModule) -> None:
    calls = [node for node in module.graph.nodes if str(node.target) in FUSED and node.target.namespace == "aten"]
    backwards = {_source(arguments_of(node)["out"]): node for node in calls if "backward" in str(node.target)}
    for call in [node for node in calls if "backward" not in str(node.target)]:
        given, backward = arguments_of(call), backwards.get(call)
        if not _is_worth_it(call, backward is not None) or not _is_self_contained(call, backward):
            continue
        given["overflows"] = "for_cpu" not in str(call.target)
        is_saved = call.meta.get("recompute") in _SAVING
        policy = {"recompute": call.meta.pop("recompute")} if is_saved else {}  # for its results, and not its scores
        tensors = *(given[name] for name in ("query", "key", "value")), given[FUSED[str(call.target)]]
        result, *statistics = traced(call, functools.partial(_forward, given, call.meta["val"][0]), *tensors)
        for node in (result, *statistics):
            node.meta |= policy
        if backward is not None:
            backward.meta.pop("recompute", None)
            grad = next(iter(arguments_of(backward).values()))
            formulas = functools.partial(_backward, given, backward.meta["val"])
            _replace(backward, traced(backward, formulas, grad, result, *statistics, *tensors))
        _replace(call, [result])
    if calls:
        module.graph.eliminate_dead_code()


def _is_worth_it(call: Node, has_backward: bool) -> bool:
    """Whether it has one query or its scores are a large product, with heads for which our backward is the faster."""
    given = arguments_of(call)
    q, k, v = (given[name].meta["val"] for name in ("query", "key", "value"))
    if given.get(FUSED[str(call.target)]) is None or given.get("dropout_p") or q.dtype not in HALVES or q.ndim != 4:
        return False
    queries, keys, width = map(torch_private.hint, (q.shape[2], k.shape[2], max(q.shape[3], v.shape[3])))
    is_narrow = all(statically_known_true(x.shape[3] <= LONGEST_SUM // 2) for x in (q, v))
    is_regular = all(statically_known_true(x.shape[0] == q.shape[0]) for x in (k, v))
    is_regular &= not isinstance(given.get("scale"), Node)
    is_large = queries * keys >= LEAST_GROWTH * (queries + keys) * width
    decodes = not has_backward and statically_known_true(q.shape[2] == 1)  # the fused kernels tile the queries
    return is_narrow and is_regular and (is_large or decodes)


def _source(node: Any) -> Node:
    while node.target in (operator.getitem, aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


def _is_self_contained(call: Any, backward: Node | None) -> bool:
    """Whether all that it returns beside its result is for its own backward."""
    pending = [user for user in call.users if user.target is operator.getitem and user.args[1] != 0]
    for node in pending:
        pending += (user for user in node.users if user is not backward)
    return all(_source(node) is call for node in pending)


def _replace(call: Any, results: list[Node]) -> None:
    for user in [user for user in call.users if user.args[1] < len(results) and results[user.args[1]]]:
        user.replace_all_uses_with(results[user.args[1]])
        call.graph.erase_node(user)
    call.target, call.args, call.kwargs = aten.alias.default, (results[0],), {}  # which no draw keeps alive


def _scale(given: dict[str, Any], query: Tensor) -> float:
    return query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]


def _scores(given: dict[str, Any], query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    products = wide_bmm(query.flatten(0, 1), by_head(key, query).mT).unflatten(0, query.shape[:2])
    scores = products * _scale(given, query) + bias
    if given["overflows"] and bias.dtype == torch.bfloat16:
        scores = scores.masked_fill(bias < _OVERFLOWS, -math.inf)
    if not given.get("is_causal"):
        return scores
    rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
    return scores.masked_fill(columns > rows[:, None], -math.inf)


def _weights(scores: Tensor, peak: Tensor, share: Tensor) -> Tensor:
    return (fast_exp(scores - peak) * share).masked_fill(peak == -math.inf, 0)


def _forward(given: dict[str, Any], like: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Any:
    scores = _scores(given, query, key, bias)
    peak = scores.amax(-1, keepdim=True)
    share = fast_exp(scores - peak).sum(-1, keepdim=True).reciprocal()
    result = _weights(scores, peak, share).to(query.dtype).flatten(0, 1).bmm(by_head(value, query))
    return laid_out_as(like, result.unflatten(0, query.shape[:2])), peak, share


def _backward(given: dict[str, Any], like: tuple[Any, ...], grad: Tensor, result: Tensor, *tensors: Tensor) -> Any:
    peak, share, query, key, value, bias = tensors
    weights, heads = _weights(_scores(given, query, key, bias), peak, share), query.shape[:2]
    incoming = wide_bmm(grad.flatten(0, 1), by_head(value, query).mT).unflatten(0, heads)
    of_scores = weights * (incoming - (grad.float() * result.float()).sum(-1, keepdim=True))
    of_products = (of_scores * _scale(given, query)).to(query.dtype).flatten(0, 1)

    def over_groups(x: Tensor, y: Tensor, shared: Tensor) -> Tensor:
        each = x.mT.bmm(y.flatten(0, 1)).unflatten(0, (*shared.shape[:2], -1))
        return each.squeeze(2) if statically_known_true(each.shape[2] == 1) else each.sum(2)

    gradients = [
        of_products.bmm(by_head(key, query)).unflatten(0, heads),
        over_groups(of_products, query, key),
        over_groups(weights.to(query.dtype).flatten(0, 1), grad, value),
        of_scores.to(bias.dtype),
    ]
    return [
        None if each is None or each.ndim != 4 else laid_out_as(each, x)
        for each, x in zip(like, gradients, strict=False)
    ]
