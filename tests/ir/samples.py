"""IR texts, written as the printer writes them, that between them use every construct.

They are stored text of version 1, which every later release must read: add to them, and never edit them.
"""

JAGGED = """\
version = 2

def program(values: f32[n, 4], offsets: i64[b + 1], pick: i64[m]):
    pooled = f32[m, 4]
    with nest():
        origin("aten.index.Tensor", "model.py:41: y = x[\\"pick\\"]")
        for i, d in loops(m, 4):
            v0 = pick[i]
            x0 = indirect(v0, below=b, wrap=True)
            x1 = indirect(offsets[x0], below=n + 1)
            x2 = indirect(offsets[x0 + 1], below=n + 1)
            pooled[i, d] = reduce(add, [tanh(values[x1 + r0, d]) for r0 in range(x2 - x1)])
        for i in loops(m):
            check(v0, below=b, wrap=True, origin=("aten.index.Tensor", "model.py:41"))
    return pooled
"""

FOLDS = """\
version = 2
n = size(low=1, high=4096, hint=64)

@combine()
def combine0(a0: f32, a1: f32, b0: f32, b1: f32):
    return a0 * b0, a1 * b0 + b1

@combine(identity=(0,))
def combine1(a0: i64, b0: i64):
    v0 = a0 + b0
    return v0 - v0 // 7 * 7

def program(x: f32[3, n], k: i64[3, n]):
    soft = f32[3, n]
    best = i64[3]
    state = f32[3, n](strides=(1, 3))
    spread = f32[3]
    residue = i64[3]
    with nest():
        for i, r0 in loops(3, n):
            v0[r0] = x[i, r0]
        for i, j in loops(3, n):
            v1, v2 = reduce(online_softmax, [(v0[r0], f32(1.0)) for r0 in range(n)])
            soft[i, j] = exp(x[i, j] - v1) / v2
        for i in loops(3):
            v3, v4 = reduce(argmax, [(v0[r0], index(r0)) for r0 in range(n)])
            best[i] = v4
            for j in loops(n):
                v5, v6 = scan(combine0, [(f32(0.5), v0[r0]) for r0 in range(n)], at=j, reverse=True)
                state[i, j] = v6
            v7, v8, v9 = reduce(moments, [(v0[r0], f32(0.0), f32(1.0)) for r0 in range(n)])
            spread[i] = v8 / v9
            residue[i] = reduce(combine1, [k[i, r0] % 7 for r0 in range(n)])
    return soft, best, state, spread, residue
"""

STORES = """\
version = 2

def program(x: bf16[n], k: i32[n], table: bf16[4], scale: f64[()](place="python")):
    padded = bf16[n + 2]
    for i in loops(n + 2):
        v0 = where(holds(i >= 1 and i < n + 1), load(x[i - 1], when=i >= 1 and i < n + 1), -inf)
        padded[i] = bf16(f32(v0) * f32(scale[()]))
    summed = bf16[4](base=table)
    largest = bf16[4](base=table)
    for i in loops(n):
        x0 = indirect(k[i], below=4)
        v0 = x[i]
        summed[x0] += v0
        if i >= 1:
            accumulate(largest[x0], maximum, v0)
    bits = i16[2 * n](home=padded)
    for i in loops(2 * n):
        bits[i] = ~bitcast(x[i // 2], i16) >> i16(index(min(3, i % 5)))
    update(table, summed)
    return largest, bits
"""

CALLS = """\
version = 2
u = size(high=12, hint=3)

def program(n: size, _0: given(2 * n + 1), x: f32[n, 3](strides=(s, 1)), flag: bool[()], cond: opaque):
    add = constant(f32[3])
    _0_1 = constant(opaque(name="0 1"))
    found: i64[u, 2](strides=(1, u)) = call(aten.nonzero.default(x), role="fallback", origin="aten.nonzero")
    top = f32[n]
    (top, _) = aten.max.dim(view(x, (3, n), (1, s)), 0, keepdim=False)
    copy = f32[3]
    call(aten.mul_.Scalar(copy, -1.5), bases=((copy, add),), pure=False, aliases=True)
    def body0(a: f32[3]):
        b = f32[3]
        for i in loops(3):
            b[i] = a[i] + f32(index(u))
        return b
    chosen = f32[3]
    (chosen,) = call(cond(flag, body0, (copy,)), role="host")
    h: opaque = _0_1(None, "it's \\"text\\"", f16, device("cpu"), torch.strided, complex(0.0, -inf), **{"from": n // 2})
    ratio: f64[()](place="python") = operator.truediv(u, 2)
    return found, top, chosen, ratio, h, (u, view(copy, (2,), (1,), 1))
"""

PIECES = """\
version = 2

def program(x: f32[2, 4](donated=True)):
    doubled = f32[2, 4](home=x)
    for i, j in loops(2, 4):
        doubled[i, j] = x[i, j] * 2.0
    swapped = f32[2, 4]
    for j in loops(4):
        swapped[0, j] = doubled[1, j]
        swapped[1, j] = doubled[0, j]
    return swapped
"""

SAMPLES = {"pieces": PIECES, "jagged": JAGGED, "folds": FOLDS, "stores": STORES, "calls": CALLS}
