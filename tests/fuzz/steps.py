"""The fuzzer's vocabulary. Each step adds a few lines to a draft `d`, or is rejected."""

import torch

from tests.fuzz.draft import FLOATS, INTEGERS, require

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def at(dim, text):
    return ":, " * dim + str(text)


def with_size(shape, dim, *sizes):
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def a_slice(d):
    return d.choice("1:", ":-1", "::2", "1::2", "2:", ":2", "1:-1", "::3", "-3:", "1:6:2", "3:4", ":8")


def as_strided_arguments(d, x):
    if d.chance(0.5):  # a slice of the base, maybe permuted or of lower rank
        dims = d.random.sample(range(x.ndim), d.random.randint(max(x.ndim - 1, 1), x.ndim))
        steps = [d.choice(1, 1, 2) for _ in dims]
        cuts = [d.choice("", " - 1") if by == 1 else " // 2" for by in steps]
        shape = ", ".join(f"{x}.size({dim}){cut}" for dim, cut in zip(dims, cuts, strict=True))
        strides = ", ".join(f"{x}.stride({dim}) * {by}" for dim, by in zip(dims, steps, strict=True))
        return f"[{shape}], [{strides}]".replace(" * 1", "") + d.choice("", "", ", 1")
    shape = [d.choice(1, 2, 3, 4, 5, 9) for _ in range(d.choice(1, 2, 2, 3))]
    return f"{shape}, {[d.choice(0, 1, 1, 2, 3, 5, 8) for _ in shape]}" + d.choice("", ", 0", ", 2", ", 5")


def a_view(d, x):
    dim, other = d.dim(x), d.random.randrange(x.ndim)
    return d.choice(
        f"{x}[{at(dim, a_slice(d))}]",
        f"{x}[{at(other, a_slice(d))}]",
        f"{x}[{at(other, a_slice(d))}]",
        f"{x}[{at(other, d.choice(0, 1, -1))}]",
        f"{x}.permute({d.random.sample(range(x.ndim), x.ndim)})",
        f"{x}.transpose(0, -1)",
        f"{x}.flatten({min(dim, other)}, {max(dim, other)})",
        f"{x}.reshape({d.choice('-1', '-1, 2', '2, -1', '3, -1', '-1, 4', f'{x}.shape[::-1]', f'{x}.size(-1), -1')})",
        f"{x}.unflatten({dim}, {d.choice((2, -1), (-1, 2), (-1, 3), (-1, 4), (1, -1))})",
        f"{x}.diagonal({d.choice(0, 1, -2)}, {dim}, {other})",
        f"{x}.unfold({dim}, {d.choice(1, 2, 3, 4)}, {d.choice(1, 2, 3)})",
        f"{x}.chunk({d.choice(2, 3)}, {dim})[{d.choice(0, -1)}]",
        f"{x}.unsqueeze({dim}).expand({with_size([-1] * (x.ndim + 1), dim, d.choice(1, 2, 5))})",
        f"{x}.as_strided({as_strided_arguments(d, x)})",
    )


@step(14)
def view(d):
    d.let(a_view(d, d.pick("fffib")))


@step(4)
def as_strided(d):
    x = d.pick()
    d.let(f"torch.as_strided{d.choice('', '', '_copy')}({x}, {as_strided_arguments(d, x)})")


@step(7)
def rearrange(d):
    x = d.pick("fffib")
    dim, ends = d.dim(x), [d.choice(0, 1, 2, 5, -1) for _ in range(2 * d.random.randint(1, min(x.ndim, 2)))]
    d.let(
        d.choice(
            f"{x}.flip({dim})",
            f"{x}.roll({d.choice(1, -2, 7)}, {dim})",
            f"{x}.repeat({with_size([1] * x.ndim, dim, 2)})",
            f"{x}.repeat_interleave({d.choice(2, 3)}, {dim})",
            f"{x}.{d.choice('contiguous()', 'clone()', 'tril()', 'triu(1)')}",
            f"F.pad({x}, {ends}, value={d.choice(0, 1)})",
            f"F.pad({x}, {ends}, value={d.choice(0, 1, '-torch.inf')})",
            f"F.pad({x}, {[abs(end) for end in ends]}, {d.choice('reflect', 'replicate')!r})",
        )
    )


@step(4)
def join(d):
    x = d.pick("fffib")
    dim = d.dim(x)
    if d.chance(0.25):
        return d.let(f"torch.stack([{x}, {d.like(x.shape)}], {d.random.randint(0, x.ndim)})")
    parts = [
        x,
        *(d.like(with_size(x.shape, dim, d.choice(d.size(), x.shape[dim])), x.dtype) for _ in range(d.choice(1, 2))),
    ]
    d.let(f"torch.cat([{', '.join(map(str, d.random.sample(parts, len(parts))))}], {dim})")


@step(3)
def swap_pieces(d):
    x = d.pick()
    dim, count = d.dim(x), d.choice(2, 2, 3, 4)
    require(all(n % count == 0 for n in x.shape[dim]))
    pieces = [f"{x}.chunk({count}, {dim})[{d.random.randrange(count)}] * {d.choice(1, -1, 2)}" for _ in range(count)]
    d.let(f"torch.cat([{', '.join(pieces)}], {dim})")


@step(2)
def optimiser_step(d):
    """The same operators on several independent tensors."""
    form = d.choice("{0} * 0.5 + {1}", "({0} * {1}).sum()", "({0} + {1}).sum(0)", "{0} - {1}.amax()", "{0}.add_({1})")
    pairs = [d.pick("f", exact=True), *(d.fresh([d.size()] * d.choice(0, 1, 2), torch.float32) for _ in range(3))]
    pairs = [(x, d.like(x.shape, x.dtype, exact=True, broadcast=True)) for x in pairs]
    if "add_" not in form:
        return [d.let(form.format(*pair), rounded="sum" in form) for pair in pairs]
    for pair in pairs:
        d.attempt(lambda d, pair=pair: d.mutate(pair[0], form.format(*pair)))


@step(6)
def unary(d):
    if d.chance(0.4):
        return d.let(f"{d.pick('f', 0)}.{d.choice('tanh', 'sigmoid', 'exp', 'square', 'atan')}()", rounded=True)
    x = d.pick("ffib", 0, exact=True)
    rough = {
        "f": ["{}.abs()", "{}.relu()", "{}.floor()", "{}.clamp(-1, 2)", "{} > 0", "{}.isnan()", "{}.sign()", "-{}"],
        "i": ["{} // 3", "{} % 5", "{} & 6", "{} == 1", "{} < 2", "{}.clamp(0, 3)", "{} * 50", "{} - 3", "{} >> 1"],
        "b": ["~{}", "{} * 1.5", "{} + 1"],
    }
    d.let(d.choice(*rough[x.kind]).format(x))


@step(12)
def binary(d):
    smooth = d.chance(0.75)
    x = d.pick("fffi", 0, exact=not smooth)
    y = d.like(x.shape, d.choice(x.dtype, x.dtype, None), exact=not smooth, broadcast=True)
    # Beside a half, eager rounds a 0-d operand first on one device and not on another.
    loose = x.dtype != y.dtype and 0 in (x.ndim, y.ndim) and "f" in (x.kind, y.kind)
    if not smooth:
        require(not loose)
        forms = [
            "torch.maximum({}, {})",
            "torch.minimum({}, {})",
            "{} < {}",
            "{} == {}",
            "torch.where({0} > 0, {0}, {1})",
        ]
        return d.let(d.choice(*forms, "{}.masked_fill({} > 0, 2)").format(x, y))
    form = d.choice("{} + {}", "{} - {}", "{} * {}", "{1} * {0}", "{} * 0.5 + {}", "{} * 2 - {}")
    require(x.finite and y.finite or not (d.is_rounded(x) or d.is_rounded(y)))
    d.let(form.format(x, y), loose)


@step(4)
def cast(d):
    if d.chance(0.6):
        return d.let(f"{d.pick('ffib', 0)}.to({d.choice(*FLOATS[-4:])})")
    x, dtype = d.pick("fib", 0, exact=True), d.choice(*INTEGERS, torch.bool)
    if x.kind == "f" and dtype != torch.bool:  # C leaves a conversion that is out of range undefined
        info = torch.iinfo(dtype)
        require(all(((each.double() >= info.min) & (each.double() <= info.max)).all() for each in x.tensors))
    d.let(f"{x}.to({dtype})")


@step(3)
def positions(d):
    x = d.pick()
    dim = d.dim(x)
    counted = d.let(f"torch.arange({x}.size({dim}), device={x}.device)[{':' + ', None' * (x.ndim - 1 - dim)}]")
    lengths = d.input("indices", with_size(x.shape, dim, d.fixed(1)), 0, x.shape[dim]) if d.chance(0.4) else None
    test = d.choice(
        *(f"{counted} {sign} {lengths or d.choice(1, 2, 5)}" for sign in ("<", ">=", "==")), f"{counted} % 3 == 1"
    )
    d.let(d.choice(f"{x} + {counted}", f"torch.where({test}, {x}, {d.choice(0, 0, 1)})", f"{x} * ({test})"))


def an_index(d, x, dim, shape, wraps=False, depth=2):
    """A variable of this shape that indexes the dimension: loaded, or computed from other indices."""
    size, length = x.shape[dim], f"{x}.size({dim})"
    require(min(size) > 0)
    form = d.choice(
        *["loaded"] * 3, *["table", "arange", "modulo", "clamp", "argmax", "counted", "shifted"] * bool(depth)
    )
    if form == "loaded":
        low = tuple(-n for n in size) if wraps and d.chance(0.5) else 0
        return d.input("indices", shape, low, size, runs=d.chance(0.4), dtype=wraps and d.chance(0.2) and torch.int32)
    if form == "table":
        table = an_index(d, x, dim, [d.size()], wraps, depth - 1)
        return d.let(f"{table}[{an_index(d, table, 0, shape, True, depth - 1)}]")
    if form == "arange":
        shift = d.choice(0, 1, 2)
        table = d.let(f"torch.arange({length} - {shift}, device={x}.device)")
        return d.let(f"{table}[{an_index(d, table, 0, shape, True, depth - 1)}] + {shift}")
    if form == "shifted":
        inner = an_index(d, x, dim, shape, False, depth - 1)
        return d.let(
            d.choice(f"{length} - 1 - {inner}", f"{inner} // 2", f"{inner} - {length}" if wraps else f"{inner} * 1")
        )
    if form == "argmax":
        return d.let(f"{d.like([*shape, size], exact=True)}.argmax(-1)")
    if form == "counted":
        require(len(shape) == 1)
        counted = f"torch.arange({d.like(shape)}.size(0), device={x}.device)"
        return d.let(f"({counted} {d.choice('* 2', '+ 1', '// 2', '* -3')}) % {length}")
    source = d.like(shape, torch.int64)
    return d.let(f"{source} % {length}" if form == "modulo" else f"{source}.clamp(0, {length} - 1)")


@step(10)
def gather(d):
    x = d.pick()
    dim, some = d.random.randrange(x.ndim), [d.size() for _ in range(d.choice(1, 1, 2))]
    match d.choice("index", "index", "pair", "select", "gather", "embedding", "take"):
        case "index":
            d.let(f"{x}[{at(dim, an_index(d, x, dim, some, wraps=True))}]")
        case "pair":
            require(dim > 0)
            d.let(f"{x}[{an_index(d, x, 0, some, True)}, {at(dim - 1, an_index(d, x, dim, some[-1:], True))}]")
        case "select":
            d.let(f"{x}.index_select({dim}, {an_index(d, x, dim, some[:1])})")
        case "gather":
            d.let(f"{x}.gather({dim}, {an_index(d, x, dim, with_size(x.shape, dim, d.choice(some[0], d.fixed(1))))})")
        case "embedding":
            require(x.ndim == 2)
            d.let(f"F.embedding({an_index(d, x, 0, some)}, {x})")
        case "take":
            flat = d.let(f"{x}.flatten()")
            d.let(f"{x}.take({an_index(d, flat, 0, some)})")


def a_scatter(d, x, count=None):
    """A method's name, its arguments, and whether the result is rounded."""
    dim, count = d.random.randrange(x.ndim), count or d.choice(d.size(), d.size(), d.fixed(1), d.fixed(40))
    name = d.choice(
        "index_add", "index_add", "index_put", "scatter_add", "scatter_reduce", "scatter", "index_copy", "index_fill"
    )
    shape = with_size(x.shape, dim, count)
    if name == "index_fill":
        return name, f"{dim}, {an_index(d, x, dim, [count])}, 2", False
    if name == "index_put":
        index, source = an_index(d, x, 0, [count], True), d.like(with_size(x.shape, 0, count), x.dtype)
        return name, f"({index},), {source}, accumulate=True", not (x.sums_exactly and source.sums_exactly)
    source = d.like(shape, x.dtype)
    inexact = not (x.sums_exactly and source.sums_exactly)
    if name in ("scatter", "index_copy"):  # with repeats, any one of the values may win
        index = d.input("distinct", *([shape, dim] if name == "scatter" else [[count], 0]), x.shape[dim])
        return name, f"{dim}, {index}, {source}", False
    arguments = f"{dim}, {an_index(d, x, dim, [count] if name == 'index_add' else shape)}, {source}"
    if name != "scatter_reduce":
        return name, arguments, inexact
    how = d.choice("amax", "amin", "sum", "mean")
    require(how in ("sum", "mean") or not (d.is_rounded(x) or d.is_rounded(source)))
    rounded = x.kind == "f" and (how == "mean" or how == "sum" and inexact)
    return name, f"{arguments}, {how!r}, include_self={d.chance(0.5)}", rounded


@step(8)
def scatter(d):
    x = d.pick("ffffiib")
    x = d.let(f"torch.zeros_like({x})") if d.chance(0.2) else x
    name, arguments, rounded = a_scatter(d, x)
    d.let(f"{x}.{name}({arguments})", rounded)


@step(1)
def crowded_scatter(d):
    """Hundreds of updates for each address."""
    x = d.fresh([d.fixed(d.choice(1, 2, 2, 3)) for _ in range(d.choice(1, 1, 2))], d.choice(*FLOATS, *INTEGERS[::2]))
    name, arguments, rounded = a_scatter(d, x, d.fixed(d.choice(129, 256, 290, 449, 1031)))
    d.let(f"{x}.{name}({arguments})", rounded)


@step(3)
def scatter_into_view(d):
    x = d.pick()
    dim = d.dim(x)
    view, name, arguments = d.choice(
        (f"{x}[{at(dim, '1::2')}]", "slice_scatter", f"{dim}, 1, None, 2"),
        (f"{x}[{at(dim, ':2')}]", "slice_scatter", f"{dim}, 0, 2"),
        (f"{x}.select({dim}, -1)", "select_scatter", f"{dim}, -1"),
        (f"{x}.diagonal(1)", "diagonal_scatter", "1"),
        (f"{x}.as_strided([2, 2], [3, 1], 1)", "as_strided_scatter", "[2, 2], [3, 1], 1"),
    )
    require(all(each.is_contiguous() and not each.storage_offset() for each in x.tensors))  # eager copies the storage
    d.let(f"{x}.{name}({d.like(d.let(view).shape, x.dtype)}, {arguments})")


@step(9)
def mutate(d):
    x = d.pick()
    for _ in range(d.choice(0, 1, 1, 2)):
        require(x.ndim)
        x = d.let(a_view(d, x))
    if x.ndim and d.chance(0.3):
        name, arguments, rounded = a_scatter(d, x)
        return d.mutate(x, f"{x}.{name}_({arguments})", rounded)
    y = d.like(x.shape, x.dtype, broadcast=True)
    if y.storage == x.storage:
        y = d.let(d.choice(f"{y}.clone()", f"{y}.flip(0)", f"{y}.roll(1)", f"{y} * 2"))
    require(x.finite and y.finite or not (d.is_rounded(x) or d.is_rounded(y)))
    forms = ".add_({})", ".mul_({})", ".copy_({})", "[...] = {}", ".mul_(2)", ".fill_(3)", ".neg_()"
    d.mutate(x, f"{x}{d.choice(*forms).format(y)}")


@step(2)
def permute_in_place(d):
    x = d.pick()
    dim = d.dim(x)
    moved = d.let(d.choice(f"{x}.flip({dim})", f"{x}.roll(1, {dim})", f"{x} + {x}.narrow({dim}, 0, 1)"))
    d.mutate(x, f"{x}.{d.choice('copy_', 'add_')}({moved})")


def reduced(d, x):
    """A reduction of x, and whether it is rounded."""
    dim, keep = d.dim(x), d.choice("", ", keepdim=True")
    dims = d.choice(dim, dim, dim, sorted(d.random.sample(range(x.ndim), d.random.randint(1, x.ndim))))
    forms = [(f"{x}.sum({dims}{keep})", not x.sums_exactly)] * 3
    if x.kind == "f":
        forms += [(f"{x}.{name}({dims}{keep})", True) for name in ("mean", "logsumexp")]
        forms += [(f"{x}.var({dims}, correction={d.choice(0, 1)}{keep})", True)] * x.finite
    if not d.is_rounded(x):
        forms += [(f"{x}.{d.choice('amax', 'amin')}({dims}{keep})", False)] * 2
        forms += [(f"{x}.{d.choice('argmax', 'argmin', 'any', 'all')}({dim}{keep})", False)]
        forms += [(f"{x}.{d.choice('max', 'min')}({dim}{keep})[{d.choice(0, 1)}]", False)]
        forms += [(f"{x}.sign().prod({dim}{keep})", False)] * (not d.grad)
    return d.choice(*forms)


@step(14)
def reduction(d):
    x = d.pick("ffffib")
    total = d.let(*reduced(d, x))
    if total.ndim == x.ndim and d.chance(0.7):
        d.let(f"{x} - {total}")


@step(1)
def channel_groups(d):
    """A reduction over groups of channels that lie side by side in memory."""
    groups, length = d.choice(2, 3, 4), d.choice(d.size(), d.fixed(24), d.fixed(40), d.fixed(130))
    shape = [d.fixed(d.choice(1, 2)), d.fixed(groups * d.choice(2, 3, 4)), length]
    x = d.input("data", shape, d.choice(*FLOATS), order=[0, 2, 1])
    if d.chance(0.4):
        return d.let(f"F.group_norm({x}, {groups}, eps=1.0)", rounded=True)
    grouped = d.let(d.choice(f"{x}.reshape({x}.size(0), {groups}, -1)", f"{x}.unflatten(1, ({groups}, -1)).flatten(2)"))
    d.let(*reduced(d, grouped))


@step(6)
def normalise(d):
    x = d.pick("f")
    dim = d.dim(x)
    match d.choice("softmax", "log_softmax", "layer_norm", "rms", "cross_entropy", "batch_norm", "weighted"):
        case "batch_norm":  # eager's gradient on CPU misreads a strided weight
            require(x.ndim > 1 and x.finite and (weight := d.like(x.shape[1:2], x.dtype)).finite)
            d.let(f"F.batch_norm({x}, None, None, {weight}.contiguous(), training=True, eps=1.0)", rounded=True)
        case "layer_norm":
            weight, bias = (d.like(x.shape[-1:], x.dtype) for _ in range(2))
            require(x.finite and weight.finite and bias.finite)
            d.let(f"F.layer_norm({x}, {x}.shape[-1:], {weight}, {bias}, eps=1.0)", rounded=True)
        case "weighted":
            require(x.finite and (y := d.like(x.shape, x.dtype)).finite)
            weights = d.choice(f"{x}.softmax({dim})", f"{x}.log_softmax({dim}).exp()")
            term = d.choice(
                f"{y}.tanh()", f"{x}.log_softmax({dim})", f"({x}.log_softmax({dim}) - {y}.log_softmax({dim}))"
            )
            d.let(f"({weights} * {term}).sum({dim})", rounded=True)
        case "rms":
            d.let(f"{x} * ({x}.square().mean({dim}, keepdim=True) + 1).rsqrt()", rounded=True)
        case "cross_entropy":
            require(x.ndim == 2 and x.finite)
            target = an_index(d, x, 1, x.shape[:1])
            d.let(f"F.cross_entropy({x}, {target}, reduction={d.choice('none', 'mean')!r})", rounded=True)
        case name:
            d.let(f"{x}.{name}({dim})", rounded=True)


@step(2)
def window(d):
    x = d.pick("f", 2, exact=True)
    rank = min(x.ndim - 1, 2)
    shape = f"{d.choice(2, 3)}, {d.choice(1, 2)}, {d.choice(0, 1)}, ceil_mode={d.chance(0.3)}"
    average = d.chance(0.5) or not x.finite
    d.let(f"F.{'avg' if average else 'max'}_pool{rank}d({x}, {shape})", rounded=average)


@step(3)
def small_convolution(d):
    x = d.pick("f")
    require(x.finite and x.ndim > 1 and all(x.shape))
    rank = min(x.ndim - 1, 2)
    window = [d.choice(1, 2, 3) for _ in range(rank)]
    weight = d.fresh([x.shape[-rank - 1], d.fixed(1), *map(d.fixed, window)], x.dtype)
    require(weight.finite)
    settings = f"stride={d.choice(1, 1, 2)}, padding={d.choice(0, 1, 2)}, dilation={d.choice(1, 1, 2)}"
    d.let(
        f"F.conv{d.choice('', '', '_transpose')}{rank}d({x}, {weight}, {settings}, groups={weight}.size(0))",
        rounded=True,
    )


@step(2)
def library(d):
    x = d.pick("f")
    y = d.like([x.shape[-1], d.size()], x.dtype)
    require(x.finite and y.finite)
    d.let(f"{x} @ {y}", rounded=True)


def a_factor(d, shape, dtype):
    """A matrix that is loaded, or computed in a way that gives something other than zero past its end."""
    match d.choice("plain", "plain", "shifted", "codes", "table", "rows", "normed"):
        case "plain":
            return d.fresh(shape, dtype)
        case "shifted":
            return d.let(d.choice("{} + 1", "({} - 1).abs()", "({} < 1).to({})").format(d.fresh(shape, dtype), dtype))
        case "codes":
            return d.let(f"(({d.fresh(shape, torch.int8)} & 7).to({dtype}) - 4) * {d.like(shape[-1:], dtype)}")
        case "table":
            return d.let(f"{d.fresh([d.fixed(4)], dtype)}[{d.input('indices', shape, 0, 4)}]")
        case "rows":
            return d.let(f"{d.fresh([d.fixed(5), shape[1]], dtype)}[{d.input('indices', shape[:1], 0, 5)}]")
    x = d.fresh(shape, dtype)
    return d.let(f"{x} - {x}.amax(-1, keepdim=True)")


@step(4)
def matmul(d):
    """Large enough for a dot, with a prologue on each side and an epilogue."""
    dtype = d.choice(torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
    m, k, n = (d.choice(d.size(), *map(d.fixed, (9, 16, 17, 20, 32))) for _ in range(3))
    x, w = a_factor(d, [m, k], dtype), a_factor(d, [n, k], dtype)
    require(x.finite and w.finite and min(*m, *k, *n) > 0)
    y = d.let(d.choice(f"{x} @ {w}.t()", f"F.linear({x}, {w}, {d.fresh([n], dtype)})"), rounded=True)
    match d.choice("none", "pointwise", "gated", "reduced", "chained"):
        case "pointwise":
            d.let(f"{y}.{d.choice('tanh()', 'float()', 'square()')} + {d.like(y.shape, dtype, broadcast=True)}")
        case "gated":
            d.let(f"F.silu({y}) * F.linear({x}, {d.fresh([n, k], dtype)})")
        case "reduced":
            d.let(f"{y}.float().{d.choice('sum', 'logsumexp', 'mean')}({d.choice(0, 1)})")
        case "chained":
            d.let(f"{y}.tanh() @ {d.fresh([n, d.fixed(16)], dtype)}")


@step(2)
def matrix_vector(d):
    """Several products of one vector, as in decoding, whose results may be rotated or written into a cache."""
    dtype, k, half = d.choice(torch.bfloat16, torch.float32), d.choice(d.size(), d.fixed(20)), d.choice(2, 3, 8)
    x = a_factor(d, [d.fixed(1), k], dtype)
    require(x.finite and min(k) > 0)
    at, n = d.input("indices", [d.fixed(1)], 0, 3), d.fixed(2 * half)
    for _ in range(d.choice(1, 2, 3)):
        w = a_factor(d, [n, k], dtype)
        require(w.finite)
        y = d.let(f"F.linear({x}, {w})", rounded=True)
        y = d.let(d.choice(f"{y} + {d.fresh([n], dtype)}", f"{y} + torch.cat([-{y}[:, {half}:], {y}[:, :{half}]], 1)"))
        if d.choice(True, False):
            d.let(f"{d.fresh([d.fixed(3), n], dtype)}.index_copy(0, {at}, {y})")


@step(1)
def grouped_matmul(d):
    """The library takes rows and groups in multiples of 16 bytes. Many of the groups are empty."""
    groups, eighths = d.choice(2, 3, 7, 17), d.choice(1, 2, 5, 9)
    ends = d.input("offsets", groups, eighths, eighths, dtype=torch.int32)
    k, n = (d.fixed(d.choice(8, 16, 24)) for _ in range(2))
    x = d.input("data", [d.fixed(8 * eighths), k], torch.bfloat16)
    w = d.input("data", [d.fixed(groups), n, k], torch.bfloat16)
    d.let(f"torch._grouped_mm({x}, {w}.mT, {ends}[1:] * 8)", rounded=True)


@step(9)
def scan(d):
    x = d.pick("fffib")
    dim = d.dim(x)
    backward = d.chance(0.3)
    x = d.let(f"{x}.flip({dim})") if backward else x
    match d.choice("cumsum", "cumsum", "cumsum", "cummax", "logcumsumexp", "cumprod", "recurrence"):
        case "cumsum":
            # On a GPU eager rounds a half at every step, so that its own error would hide a fault.
            require(x.sums_exactly or x.dtype.itemsize > 2)
            y = d.let(f"{x}.cumsum({dim})", not x.sums_exactly)
        case "cummax":
            require(not d.is_rounded(x))
            y = d.let(f"{x}.{d.choice('cummax', 'cummin')}({dim})[{d.choice(0, 1)}]")
        case "logcumsumexp":
            require(x.dtype.itemsize > 2)
            y = d.let(f"{x}.logcumsumexp({dim})", rounded=True)
        case "cumprod":
            require(x.dtype.itemsize > 2)
            y = d.let(f"{x}.sigmoid().cumprod({dim})", rounded=True)
        case "recurrence":
            require(x.kind == "f" and x.finite and x.dtype.itemsize > 2 and min(x.shape[dim]) > 0)
            gate = d.let(f"{d.like(x.shape, x.dtype)}.sigmoid()", rounded=True)
            y = d.let(f"associative_scan(recurrence, ({gate}, {x}), {dim}, reverse={d.chance(0.3)})[1]", rounded=True)
    if backward:
        d.let(f"{y}.flip({dim})")


@step(7)
def jagged(d):
    x = d.pick()
    dtype = d.choice(None, None, torch.int32)
    if x.ndim > 1 and d.chance(0.25):
        total = tuple(d.random.randint(0, a * b) for a, b in zip(*x.shape[:2], strict=True))
        ends = d.input("offsets", x.shape[0], total, x.shape[1], dtype=dtype)
        return d.let(f"jagged.from_padded({x}, {ends}, {d.like([total])}.size(0))")
    rows = d.choice(d.size(), d.fixed(3))
    require(min(rows) > 0)
    longest = max(-(-n // b) for n, b in zip(x.shape[0], rows, strict=True)) + d.choice(0, 1, 3, 8)
    ends, cut = d.input("offsets", rows, x.shape[0], longest, dtype=dtype), d.chance(0.2)
    padding = d.choice(0, 0, 1, -2, "-torch.inf" if x.kind == "f" and not d.grad else 0)
    ends = d.let(f"{ends}[{d.choice('1:', ':-1')}]") if cut and d.chance(0.5) else ends  # some elements are in no row
    y = d.let(f"jagged.to_padded({x}, {ends}, {max(longest - 2, 1) if cut else longest}, {padding})")
    for _ in range(d.choice(0, 1, 1, 2)):
        forms = [(f"{y} * 2 + 1", False), (f"{y}.cumsum(1)", not y.sums_exactly), (f"{y}.softmax(1)", True)]
        forms += [(f"{y} - {y}.sum(1, keepdim=True)", not y.sums_exactly), (f"{y}.tanh()", True)]
        if y.ndim > 2:  # each element is then a reduction, as attention's scores are
            forms += [(f"({y} * 2).sum(-1, keepdim=True)", not y.sums_exactly), (f"{y}.softmax(-1)", True)]
            forms += [(f"{y}.tanh().sum(-1, keepdim=True).softmax(1) * {y}", True)] * y.finite
        require(y.dtype.itemsize > 2)
        y = d.let(*d.choice(*forms))
    if not cut and d.chance(0.4):
        d.let(f"jagged.from_padded({y}, {ends}, {x}.size(0))")
    elif d.chance(0.8):
        d.let(*d.choice((f"{y}.sum(1)", not y.sums_exactly), (f"{y}.sum(1)", not y.sums_exactly), reduced(d, y)))


@step(2)
def data_dependent(d):
    x = d.pick(exact=True)
    counts = d.input("indices", x.shape[:1], 0, 3)
    y = d.let(
        d.choice(f"{x}[{x} > 0]", f"({x} > 1).nonzero()", f"{x}.repeat_interleave({counts}, 0)", f"{x}[{counts} > 0]")
    )
    d.let(*d.choice((f"{y} * 2", False), (f"{y}.sum(0)", not y.sums_exactly), (f"{y}.cumsum(0)", not y.sums_exactly)))


@step(3)
def composite(d):
    x = d.pick("f", exact=True)
    dim = d.dim(x)
    require(x.finite)
    d.let(
        *d.choice(
            (f"F.interpolate({x}[None, None], scale_factor=2.0)[0, 0]", False),
            (f"F.adaptive_avg_pool1d({x}, 3)", True),
            (f"F.one_hot({x}.argmax(-1), {x}.size(-1)) * {x}", False),
            (f"{x}.masked_scatter({x} > 0, {x}.flip({dim}))", False),
            (f"{x}.gather({dim}, (({x} > 0).cumsum({dim}) - 1).clamp(min=0))", False),
            (f"{x}.diff(dim={dim})", False),
        )
    )


@step(4)
def select(d):
    """Eager settles ties as it likes, except in a stable sort. So elsewhere only the values at the positions count."""
    x = d.pick("fffi", exact=True)
    dim = d.dim(x)
    if d.chance(0.3):
        return d.let(f"{x}.sort(dim={dim}, descending={d.chance(0.5)}, stable=True)[{d.choice(0, 1)}]")
    found = d.choice(
        f"topk({d.choice(0, 1, 2, 2, 3, 9, f'{x}.size({dim})')}, {dim}, {d.chance(0.7)})",
        f"topk({d.choice(1, 2, 3)}, {dim})",
        f"kthvalue({d.choice(1, 2, 5)}, {dim}, True)",
        f"median({dim}, True)",
    )
    # Along a stride of 0, eager's median on CPU reads what lies beside the tensor.
    require("median" not in found or all(each.stride(dim) for each in x.tensors))
    d.let(d.choice(f"{x}.detach().{found}[0]", f"{x}.detach().gather({dim}, {x}.{found}[1])"))


@step(1)
def count(d):
    x = d.pick("fi", exact=True)
    require(x.finite)
    d.let(f"{x}.detach().float().histc({d.choice(1, 4, 8)}, {d.choice('-2, 2', '0, 8', '-1, 0')})")


@step(1)
def search(d):
    x = d.pick(exact=True)
    require(x.finite)
    edges = d.input("indices", [d.size()], -4, 4, runs=True)
    d.let(f"torch.bucketize({x}.contiguous(), {edges}.to({x.dtype}).sort()[0], right={d.chance(0.5)})")


def scaled(d):
    """For sequences of calls, which change `scale`. Tracing bakes a float into some of these, and not into others."""
    x = d.pick("fffi", 0, exact=True)
    y = d.like(x.shape, x.dtype, exact=True)
    forms = """{x} * scale; {x} + scale * 2; {x}.add({y}, alpha=scale); {x}.clamp(max=scale); {x} > scale
        F.leaky_relu({x}, scale); torch.full_like({x}, scale); {x}.masked_fill({y} > 0, scale)
        F.hardtanh({x}, -2, scale); torch.addcmul({x}, {y}, {y}, value=scale); F.pad({x}, [1, 0], value=scale)
        {x} * int(scale); torch.where({x} > 0, {y}, scale); F.threshold({x}, scale, -scale)
        {x} + torch.tensor(scale).to({x}.device)"""
    text = d.choice(*forms.replace("\n", ";").split(";")).strip().format(x=x, y=y)
    d.let(text, rounded=x.kind == "f" and x.dtype != torch.float32 and ">" not in text)


def update(d):
    """An optimiser's step, with a learning rate that changes."""
    x = d.pick("f", 0, exact=True)
    y = d.like(x.shape, x.dtype, exact=True)
    forms = "{x}.add_({y}, alpha=-scale)", "{x}.sub_({y} * scale)", "{x}.mul_(scale)", "{x}.fill_(scale)"
    d.mutate(x, d.choice(*forms).format(x=x, y=y), rounded=x.dtype != torch.float32)
