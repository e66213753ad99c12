"""Writes out PyTorch's attention where it is given a mask or a bias, which its kernels would visit all of.

This comes after PyTorch has picked a kernel and has made the mask a bias, so a row that is hidden altogether keeps the
answer that eager gives it.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions import early_private
from millihenry.compiler.frontend.decompositions.custom import fast_exp
from millihenry.compiler.frontend.fx.editing import inlined, revalue, trace, traced
from millihenry.compiler.frontend.fx.origins import name_of
from millihenry.compiler.frontend.fx.storage import nodes_in, owner, tensors_in
from millihenry.compiler.frontend.products.large import LONGEST_SUM
from millihenry.compiler.frontend.products.wide_bmm import by_head, causal, laid_out_as, wide_bmm
from millihenry.compiler.frontend.rewrites.attention import CUDNN_FALSE, FUSED
from millihenry.compiler.frontend.torch_private import arguments_of
from millihenry.ir.contraction import LEAST_GROWTH
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

UNFUSED = aten._scaled_dot_product_attention_math.default
_PROBED_KEYS = 64
_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_OVERFLOWS = torch.finfo(torch.float32).min * math.log(2)  # below this, the CUDA kernels make a score -inf


def chooses_a_kernel(module: GraphModule) -> bool:
    """Whether `sdpa_kernel` is in force around Dynamo's graph, or anywhere in it."""
    flags = (
        getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in ("flash", "mem_efficient", "math", "cudnn")
    )
    return not all(flags) or any("sdpa_kernel" in name_of(node.target) for node in nodes_in(module))


def write_out_masked_attention(module: GraphModule) -> None:
    calls, stand_ins = [node for node in module.graph.nodes if str(node.target) in FUSED], dict[Any, Node]()
    backwards = {_source(arguments_of(node)["out"]): node for node in calls if "backward" in str(node.target)}
    traces: dict[str, Graph] = {}

    def written_out(call: Node, formulas: Any, given: dict[str, Any], like: Any, *args: Node) -> Any:
        """Equal layers share a trace."""
        tensors = tensors_in([like, *(node.meta["val"] for node in args)])
        settings = [given.get(name) for name in ("scale", "is_causal", "overflows")]
        key = repr([call.target, settings, like, *((x.stride(), x.storage_offset(), x) for x in tensors)])
        if key in traces:
            revalue(call, traces[key], *args)
        else:
            traces[key] = trace(call, functools.partial(formulas, given, like), *args)
        return inlined(call, traces[key], *args)

    for call in [node for node in calls if "backward" not in str(node.target)]:
        given, backward = arguments_of(call), backwards.get(call)
        if given.get(mask := FUSED[str(call.target)]) is None or given.get("dropout_p"):
            continue
        tensors = [given[name] for name in ("query", "key", "value", mask)]
        q, k, v, _ = (x.meta["val"] for x in tensors)
        if isinstance(given.get("scale"), Node) or not _is_worth_it(q, k, v, backward is not None):
            continue
        if call.target.namespace != "aten":
            if _decodes_with_own_mask(given):
                attend = functools.partial(_forward, given, call.meta["val"])
                call.replace_all_uses_with(traced(call, attend, *tensors[:3], _as_bias(call, tensors[3], stand_ins))[0])
            continue
        if not _is_self_contained(call, backward):
            continue
        given["overflows"] = "for_cpu" not in str(call.target)
        is_saved = call.meta.get("recompute") in _SAVING
        policy = {"recompute": call.meta.pop("recompute")} if is_saved else {}  # for its results, and not its scores
        result, *statistics = written_out(call, _forward, given, call.meta["val"][0], *tensors)
        for node in (result, *statistics):
            node.meta |= policy
        if backward is not None:
            backward.meta.pop("recompute", None)
            grad = next(iter(arguments_of(backward).values()))
            operands = grad, result, *statistics, *tensors
            _replace(backward, written_out(backward, _backward, given, backward.meta["val"], *operands))
        _replace(call, [result])
    if calls:
        module.graph.eliminate_dead_code()


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """For a bias that no fused kernel takes, as a transposed one is. PyTorch would widen the products to float32."""
    if attn_mask is None or attn_mask.dtype == torch.bool or is_causal or dropout_mask is not None or query.is_nested:
        return NotImplemented
    if not _is_worth_it(query, key, value, has_backward=True):
        return NotImplemented
    early_private.untraced(UNFUSED, query, key, value, attn_mask, dropout_p, **given)  # for its errors
    with torch.autocast(query.device.type, enabled=False):
        weights = aten._safe_softmax(_scores(given, query, key, attn_mask), -1)
        weights = (aten.native_dropout(weights, dropout_p, True)[0] if dropout_p else weights).to(query.dtype)
        # The backward gets the result before it is rounded, to stay as accurate as float32 allows eager to be.
        result = wide_bmm(weights.flatten(0, 1), by_head(value, query))
        return result.unflatten(0, query.shape[:2]).to(query.dtype), weights


def _as_bias(call: Node, mask: Node, stand_ins: dict[Any, Node]) -> Node:
    """Of an export's boolean mask. One small call shows what the kernel that PyTorch picks does with a hidden row."""
    given = arguments_of(call)
    q, k, v = (given[name].meta["val"] for name in ("query", "key", "value"))

    def stand_in() -> Tensor:
        shapes = ((1, x.shape[1], n, x.shape[3]) for x, n in ((q, 1), (k, _PROBED_KEYS), (v, _PROBED_KEYS)))
        ones = (torch.ones(shape, dtype=q.dtype, device=q.device) for shape in shapes)
        hidden = torch.zeros(1, 1, 1, _PROBED_KEYS, dtype=torch.bool, device=q.device)
        sees_all = call.target(*ones, hidden, 0.0, False, None, given["grouped"])[0, 0, 0, 0] > 0  # type: ignore[operator]
        return torch.where(sees_all, CUDNN_FALSE, -math.inf).to(q.dtype)

    kind = repr([q.dtype, given["grouped"], *((x.shape[1], x.shape[3]) for x in (q, k, v))])
    stand_ins[kind] = stand_ins.get(kind) or traced(call, stand_in)
    return traced(call, lambda shown, hidden: torch.where(shown, 0, hidden), mask, stand_ins[kind])


def _is_worth_it(q: Tensor, k: Tensor, v: Tensor, has_backward: bool) -> bool:
    """Whether it has one query or its scores are a large product, with heads for which our backward is the faster."""
    if q.dtype not in HALVES or not q.ndim == k.ndim == v.ndim == 4:
        return False
    queries, keys, width = map(torch_private.hint, (q.shape[2], k.shape[2], max(q.shape[3], v.shape[3])))
    is_narrow = all(statically_known_true(x.shape[3] <= LONGEST_SUM // 2) for x in (q, v))
    is_regular = all(statically_known_true(x.shape[0] == q.shape[0]) for x in (k, v))
    is_regular &= all(statically_known_true(q.shape[1] % x.shape[1] == 0) for x in (k, v))
    is_large = queries * keys >= LEAST_GROWTH * (queries + keys) * width
    decodes = not has_backward and statically_known_true(q.shape[2] == 1)  # the fused kernels tile the queries
    return is_narrow and is_regular and (is_large or decodes)


def _decodes_with_own_mask(given: dict[str, Any]) -> bool:
    """The strides of a caller's mask could change the kernel from call to call, and so could a single key."""
    q, k, mask = (given[name].meta["val"] for name in ("query", "key", "attn_mask"))
    is_own = mask.dtype == torch.bool and owner(given["attn_mask"]).op != "placeholder" and not given["is_causal"]
    conditions = q.shape[2] == 1, k.shape[2] > 1, mask.shape[-1] == k.shape[2], mask.stride(-1) == 1
    return is_own and all(map(statically_known_true, conditions))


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
    if given.get("overflows") and bias.dtype == torch.bfloat16:
        scores = scores.masked_fill(bias < _OVERFLOWS, -math.inf)
    return causal(scores) if given.get("is_causal") else scores


def _forward(given: dict[str, Any], like: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Any:
    scores = _scores(given, query, key, bias)
    peak = scores.amax(-1, keepdim=True)
    share = fast_exp(scores - peak).sum(-1, keepdim=True).reciprocal()
    weights = (fast_exp(scores - peak) * share).masked_fill(is_hidden := peak == -math.inf, 0)
    result = weights.to(query.dtype).flatten(0, 1).bmm(by_head(value, query)).unflatten(0, query.shape[:2])
    # With zeros for a hidden row's statistics, the backward needs no test for each score.
    return laid_out_as(like, result), peak.masked_fill(is_hidden, 0), share.masked_fill(is_hidden, 0)


def _backward(given: dict[str, Any], like: tuple[Any, ...], grad: Tensor, result: Tensor, *tensors: Tensor) -> Any:
    peak, share, query, key, value, bias = tensors
    weights, heads = fast_exp(_scores(given, query, key, bias) - peak) * share, query.shape[:2]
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
