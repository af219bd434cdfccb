"""Every registered function against NumPy: values, dtypes, two derivatives, and the same on pieces of a batch.

A case is an expression over the arrays in `ARRAYS`. Those that it names are traced.
"""

import itertools
import warnings
from functools import partial

import numpy as np
import pytest
from programs import assert_close, assert_gradient, pattern
from scipy import special

import sparcel as sp
from sparcel.graph import evaluate, tree
from sparcel.graph.ops.elementwise import UFUNC_OPS
from sparcel.graph.registry import OPS
from sparcel.graph.simplify import simplify
from sparcel.graph.tracer import FUNCTIONS, METHODS, UFUNCS

rng = np.random.default_rng(0)
ARRAYS = {
    "x": rng.normal(size=(4, 3)),
    "y": rng.normal(size=(4, 3)),
    "t": rng.normal(size=(4, 2, 3)),
    "v": rng.normal(size=3),
    "u": rng.normal(size=4),
    "s": np.array(0.7),
    "p": rng.uniform(0.1, 0.9, (4, 3)),
    "q": rng.normal(size=(4, 3, 3)) + 3 * np.eye(3),
    "f": rng.normal(size=(4, 3)).astype(np.float32),
    "h": rng.normal(size=(4, 3)).astype(np.float16),
    "e": np.zeros((0, 3)),
    "odd": np.array([[np.nan, 1, -np.inf], [0, np.inf, 2], [np.nan, np.nan, np.nan], [-0.0, 2, 2]]),
    "i": np.array([2, 0, -1, 2]),
    "j": np.array([[0, 2], [1, 1], [2, 0], [1, 2]], np.int32),
    "n": np.array([[7, 200, 3], [0, 9, 9], [255, 1, 4], [6, 6, 2]], np.uint8),
    "k": np.array(1),
    "m": np.array([True, False, True, True]),
    "b": rng.random((4, 3)) < 0.5,
}


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def added(x, key, value):
    x = x.copy()
    x[key] += value
    return x


def after(function, x, *args, **kwargs):
    """What a function that works in place leaves in a copy of `x`."""
    x = x.copy()
    function(x, *args, **kwargs)
    return x


NAMES = {**vars(np), "np": np, "special": special, "at": np.s_, "A": ARRAYS["x"], "nn": sp.nn, "sp": sp}
NAMES |= {"written": written, "added": added, "after": after, "bool": bool, "round": round}


def cases(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


ARITHMETIC = """
x + v; 2 - x; x * u[:, None]; s / p; -x; +x; abs(x); x % 0.7; x // 0.7; divmod(x, p); fmod(x, p); square(x); conj(x)
p ** 1.5; p ** -0.5; p ** -1.5; p ** -2; p ** float32(-0.5); p ** array(3)
p ** x; 2 ** x; x ** 2; x ** 3; x ** 4; p ** 0.5; p ** -1; x ** 0; i ** 2; float_power(p, i[:, None]); reciprocal(p)
sqrt(p); cbrt(x); exp(x); exp2(x); expm1(x); log(p); log2(p); log10(p); log1p(p); sign(x); fabs(x); fabs(i); sin(x)
cos(x); tan(p); sinh(x); cosh(x); tanh(x); arcsin(p); arccos(p); arctan(x); arcsinh(x); arccosh(1 + p); arctanh(p)
hypot(x, v); arctan2(x, y); logaddexp(x, v); logaddexp2(x, y); copysign(x, y); heaviside(x, 0.5); deg2rad(x); radians(i)
rad2deg(f); degrees(x); sinc(x); sinc(i); sinc(x - x); logaddexp(x, 0); heaviside(odd, 0.5); maximum(x, v)
minimum(0.1, x); maximum(x, x); fmax(odd, x); fmin(x, odd); maximum(odd, 1); fmax(i, 1); floor(x); ceil(x); trunc(x)
rint(x); np.round(x, 1); around(i * 17, -1); x.round(); round(x.sum(), 1); round(s * 9); floor(i)
x < v, x <= y, x > 0, 0 >= x, x == x, i != 2; isnan(odd), isinf(odd), isfinite(odd), signbit(odd)
isneginf(odd), isposinf(odd); nan_to_num(odd); nan_to_num(odd, nan=1, posinf=2); nan_to_num(i)
b & m[:, None], b | True, b ^ b, ~b, ~n; logical_and(x, b), logical_or(b, 0), logical_xor(b, n), logical_not(n)
n << 1, n >> 2, gcd(n, 6), lcm(i, 4); isclose(x, x + 1e-7); isclose(odd, odd, equal_nan=True); isclose(n, n + 1, 0, 1)
allclose(x, y); array_equal(x, x); array_equal(x, v); iscomplexobj(x); result_type(f, 1.0) == float32; where(b, x, v)
where(x, 1, 2.5); where(b, f, 0); where(m); select([x > 1, x > 0], [x, y], -1); select([b], [f]); clip(x, -0.5, 0.5)
x.clip(min=0); x.clip(None, v); clip(x, max=s); clip(n, -1, 300); clip(A, -p, p); clip(i, 0.5, 1)
x.astype(float32).dtype == float32; astype(i, float); x.astype(int); x.astype(bool); copy(x); real(x); x.real; x.conj()
zeros_like(x); ones_like(x, int32); full_like(i, 2.5); full_like(x, s); zeros_like(x, shape=(2,)); empty_like(e)
full_like(x, v, shape=(2, 3)); add(f, f, dtype=float64); x.itemsize, x.nbytes, x.size, x.ndim, size(x, 1), ndim(x)
divide(x, b * p, out=zeros_like(x), where=b); log(x, out=ones_like(x), where=x > 0); after(add, x, v, out=y.copy())
special.expit(x * 9); special.expit(f); special.log_expit(x); special.logit(p); special.erf(x); special.erfc(x)
special.ndtr(x); special.gammaln(p); special.digamma(p); special.betaln(p, s); special.xlogy(b * x, b * p)
special.xlog1py(x, p); special.entr(p); special.entr(odd); special.rel_entr(p, p[::-1]); special.expit(odd)
"""
REDUCTIONS = """
sum(x); x.sum(0); sum(t, (0, -1), keepdims=True); sum(n); sum(b, 1); sum(e, 0); sum(s); sum(x, ()); sum(f, dtype=float)
sum(x, 1, where=b); sum(x, initial=2); prod(x); x.prod(0); prod(n, 1); prod(x, 1, where=b); prod(e, 0); prod(x * b, 1)
sum(ones((4, 3)), 1, where=b); prod(full(4, 2.0), where=m); np.max(arange(4), where=m, initial=0)
np.any(arange(4), where=m); add.reduce(n, dtype=uint8); add.reduce(b, dtype=bool); maximum.reduce(f, 1, float64)
mean(x); x.mean(-1, keepdims=True); mean(i); mean(b, 0); mean(h); mean(f, 0); mean(x, where=b); mean(i, dtype=float32)
var(x); x.var(0, ddof=1); var(f, 1); var(n); std(x, 0); x.std(); std(x, where=b); std(h, 0); std(x * 0 + 1, 1)
np.max(x); x.max(0); amax(t, (1, 2), keepdims=True); np.min(n, 0); x.min(); amin(b); np.max(odd, 1); ptp(x, 0)
np.max(x, 1, where=b, initial=-9); np.min(e, 0, initial=1); np.max(stack([x, x]), 0); np.max(e, 1); np.any(b); b.any(0)
np.all(x, 1, keepdims=True); b.all(); np.any(e); np.all(b, 1, where=x > 0); count_nonzero(n, 0); nansum(odd, 1)
nanmean(odd, 0); nanmax(odd, 1); nanmin(odd); nanmin(i); nanvar(where(b, x, nan)); nanmax(x, 0)
nanstd(where(x > 1, nan, x), 0); average(x); average(x, 0, p[:, 0]); average(x, weights=p); average(A, 1, v)
average(i, weights=m); average(t, (2, 1), ones((3, 2)), keepdims=True); cov(x); cov(x, y, rowvar=False)
cov(u, bias=True); corrcoef(x.T); corrcoef(u, x[:, 0]); cumsum(x); x.cumsum(0); cumsum(b, 1); cumsum(e, 0)
cumprod(x, 0); n.cumprod(1); add.reduce(x); multiply.reduce(x, 1); maximum.reduce(x, None)
minimum.reduce(x, keepdims=True); logaddexp.reduce(x, 1); logical_or.reduce(b); logical_and.reduce(x, 1)
add.accumulate(x); multiply.accumulate(n, 1); maximum.accumulate(x); minimum.accumulate(x, -1); logaddexp.accumulate(x)
logical_or.accumulate(n, 1); logical_and.accumulate(b); logaddexp.reduce(where(b & m[:, None], x, -inf), 1).clip(-9)
logaddexp(*where(b, stack([x, y]), -inf)).clip(-9)
"""
SORTING = """
argmax(x); x.argmax(0); argmax(n, 1, keepdims=True); argmin(x, -1); n.argmin(0); argmin(b); argmax(odd, 1)
argmin(odd, 0); sort(x); sort(x, 0); sort(t, None); sort(odd); argsort(x, 0); n.argsort(kind="stable")
after(lambda z: z.sort(0), x); partition(x, 1)[:, 1]; argpartition(x, 0)[:, 0]; x.argpartition(2)[:, 2]; median(x)
median(x, 0); median(i); median(odd, 0); median(t, (0, 2), keepdims=True); median(x[b]); median(f, 1); quantile(x, 0.3)
quantile(t, [0, 0.4, 1], 0, keepdims=True); percentile(f, 90, 1); percentile(x, [10, 50]); quantile(x, s, 0)
searchsorted(sort(u), x); searchsorted([0, 2, 9], n, "right"); sort(u).searchsorted(0.1); digitize(x, [-1, 0, 1])
digitize(n, [9, 6, 1], True); isin(n, [9, 7]); isin(j, i, invert=True); isin(odd, odd); unique(n); unique(x)
unique(j, True, True, True); unique(i[m], return_counts=True); unique(odd); histogram(x, 3, (-1, 1))
histogram(x, [-1, 0, 3], weights=y); bincount(j[:, 0], minlength=4); bincount(j[:, 1], u, 3)
"""
SHAPES = """
x.reshape(2, 6); x.reshape((-1,)); reshape(t, (-1, 3)); reshape(x, (2, 6), order="F"); s.reshape(1, 1); e.reshape(3, 0)
x.ravel(); ravel(t, "F"); t.flatten(); x.T; t.mT; transpose(t, (1, -1, 0)); t.transpose(2, 0, 1); t.transpose(); s.T
swapaxes(t, 0, 2); t.swapaxes(-1, 1); moveaxis(t, [0, 1], [-1, 0]); rollaxis(t, 2); matrix_transpose(t); shape(x)
linalg.matrix_transpose(x); expand_dims(x, (0, -1)); squeeze(x[:1, None]); x[:, None].squeeze(1); rot90(x)
rot90(t, -1, (1, 2)); atleast_1d(s); atleast_2d(v, x); atleast_3d(x), atleast_3d(v); broadcast_to(v, (2, 4, 3))
broadcast_arrays(v, u[:, None]); meshgrid(u, v); meshgrid(u, v, [1, 2], indexing="ij"); flip(t); flip(x, 0); fliplr(x)
flipud(x); lib.stride_tricks.sliding_window_view(x, (2, 2)); lib.stride_tricks.sliding_window_view(t, 2, axis=-1)
einsum("bijkl,k,l", lib.stride_tricks.sliding_window_view(q, (3, 2), (2, 1)), v, u[:2])
lib.stride_tricks.sliding_window_view(t, (2, 3), (0, 0)) @ v; lib.stride_tricks.sliding_window_view(x, (), ()) @ v
concatenate([x, y, e]); concatenate((x, j), 1); concatenate([x, v], None); concatenate(t)
concatenate([f, n], dtype=float32); stack([x, A], -1); stack([s, 2.0]); hstack([u, s]); hstack([x, y]); vstack([x, v])
dstack([x, y]); column_stack([u, x]); append(x, 1); append(x, [[1, 2, 3]], 0); block([[x, y], [v, v]]); block([s, 1, v])
unstack(t, axis=1); list(x); split(x, 2); split(x, [1, 2], 1); array_split(x, 3); vsplit(x, 2); hsplit(x, 3)
dsplit(t, [1]); split(u, [3, 1]); tile(x, 2); tile(v, (2, 1, 2)); tile(x, (0, 1)); repeat(x, 2); x.repeat(3, 0)
repeat(x, [1, 0, 2], 1); repeat(x, j[:, 0], 0); repeat(x, k + 1, 1); roll(x, 1); roll(x, -5, 0); roll(t, (1, 2), (0, 2))
roll(e, 1, 0); delete(x, 1, 0); delete(x, [0, 5]); pad(x, 1); pad(x, ((0, 0), (2, 0)), constant_values=7)
pad(n, (1, 2), constant_values=(3, 4)); pad(e, 1); pad(b, 1); pad(x, 2, "edge"); pad(x, 4, mode="reflect")
pad(u, (1, 5), "wrap"); pad(x, 1, "symmetric"); pad(x, 1, constant_values=s); insert(x, 0, 1, 1); insert(x, -1, v, 0)
insert(x, 1, u, axis=1); insert(u, 2, [5, 6]); apply_along_axis(sum, 1, x)
apply_along_axis(lambda z: outer(z, z), 1, t); diff(x); diff(x, 2, 0); diff(b); diff(x, prepend=0); diff(u, append=v)
trapezoid(x); trapezoid(x, u, axis=0); trapezoid(x, y); interp(x, [-1, 0, 0.5], v); interp(x, sort(u), u * u, -1, 1)
interp(i, [2], [3]); convolve(u, v); convolve(v[:2], u, "same"); convolve(u, [1, 2], "valid"); correlate(u, v)
correlate(v[:2], u, "same"); correlate(u, v, "full"); polyval(v, x); polyval([1, 2], f); linspace(s, v, 4)
linspace(0, s, 3, False)
"""
INDEXING = """
x[1]; x[-1, 2]; x[1:3]; x[::-2, 1:]; t[..., 0]; t[:, None, 1, ::2]; x[()]; s[...]; s[None]; x[9:]; x[None, ..., None]
x[i]; x[j]; x[n % 4]; x[k]; x[:, i]; x[:, k]; x[[0, 0, 3]]; x[[]]; x[i, 1]; x[1, i]; x[i, i]; x[j, i[:, None]]; x[i, 1:]
t[i, :, i]; t[:, j % 2, j]; t[0, :, i]; t[i, ..., 0]; t[:, 0, i]; t[None, i, None]; x[i, ..., i]; x[[k, 0]]; x[range(2)]
x[arange(4), i]; x[arange(4)[:, None], j]; t[arange(4), i % 2]; t[arange(4)[:, None], arange(2), j]; x[ix_(i, [0, 2])]
x[m]; x[b]; x[m, :]; x[m, 1]; x[m, None, 1:]; x[:, v > 0]; t[:, :, v > 0]; x[A > 0]; x[m, i[m]]; t[m, :, 0]; x[m & ~m]
x[m][0]; x[m][1:]; x[m][:, 0]; x[m].mean(0); x[m].T @ y[m]; x[m].reshape(-1); x[m].shape[0]; x[b].var(); x[m][-1, 1]
concatenate([x[m], y]); sort(x[b]); x[m].cumsum(0); x[m][::-1]; x[m][x[m] > 0]; pad(u[m], 1); stack([u[m], u[m]], 1)
take(x, j); take(x, i, 1); x.take(1, 0); take(x, i * 5, 0, mode="wrap"); take(x, n, mode="clip"); sp.asarray(A)[i]
take_along_axis(x, j, 1); take_along_axis(x, j[:, :1], 0); take_along_axis(x, i, None); take_along_axis(A, j[:1], -1)
take_along_axis(q, j[..., None], -2); take_along_axis(q, j[:1, :, None], 1); take_along_axis(q[m], j[m, :1, None], 1)
compress(m, x, 0); x.compress([0, 1], 1); extract(b, x); choose(j[:, 0], [u, 1, -u]); (j % 2).choose([j, 7]); nonzero(b)
n.nonzero(); argwhere(b); flatnonzero(x > 0); unravel_index(argmax(x), x.shape); diagonal(x); x.diagonal(-1)
diagonal(t, 1, 2, 0); diag(x, 1); diag(v); diag(v, -2); diagflat(j); trace(x); t.trace(1, 1, 2); tril(x); triu(t, 1)
tril(v, -1); triu(b); q[0][diag_indices_from(q[0])]; x[tril_indices_from(x)]; x[triu_indices_from(x, 1)]
ravel_multi_index((j[:, 0], k), (3, 2)); add.reduceat(x, [0, 1, 1, 3]); add.reduceat(x, j[:, 0], 1)
add.reduceat(n, [2, 0]); add.reduceat(tile(x, (80, 1)), j[:, 0].astype(uint8))
n.astype(uint64) != -1; -1 >= n.astype(uint64); n < 2**63; n > 8; n == 256; n >= -1; j.astype(int8) < 200
"""
WRITING = """
written(x, 1, v); written(x, at[:, 0], u); written(x, at[::2, 1:], s); written(x, ..., v)
written(x, at[None, 1], v[None]); written(x, i, y); written(x, i, 0); written(x, k, v); written(x, at[:, i], u[:, None])
written(x, (i, i), u); written(x, [], 1); written(x, (arange(4), i), u); written(x, (arange(4)[:, None], j), y[:, :2])
written(t, at[i, :, 0], 1); written(x, j, v); written(x, b, 0); written(x, m, v); written(x, b, y[b])
written(x, m, y[m]); written(x, m, y[:3]); written(x, at[m, 1], s); written(x, A > 0, y[A > 0])
written(x, at[:, v > 0], 2); written(i, 0, 2.7); written(b, i, m[:, None]); written(n, i, n); written(s, (), 2)
written(x, m, v[None]); written(x[m], 0, v); written(x[m], at[:, 0], 1); written(h, i, 1); added(x, 0, v)
added(x, at[:, 1:], s); added(x, i, y); added(x, b, 1); added(x, (arange(4), i), -1); added(x, (1, 2), s)
written(x, i, v); written(x, (arange(4)[:, None], j), s); written(t, (i, i % 2), v); written(x, at[:, i], s)
written(t, (arange(4), j[:, 1] % 2), v); written(t, i, v); after(put_along_axis, x, j, s, 1); written(x, i[:0], s)
after(add.at, x, i, y); after(add.at, x, (i, i), 1); after(add.at, x, at[:, i], u); after(subtract.at, u, j, s)
after(add.at, x, (arange(4)[:, None], j), 1.5); after(add.at, x, m, v); after(add.at, n, i, 1); after(add.at, x, 1, v)
after(maximum.at, x, i, y); after(minimum.at, u, j, x[:, :2]); after(minimum.at, n, i, n); after(maximum.at, u, i, s)
after(put_along_axis, x, j, y[:, :2], 1); after(put_along_axis, x, j[:1, :1], 0, 0); after(put, x, i, u)
after(lambda z: z.put([1, 5], s), x); after(copyto, x, v, where=b); after(copyto, x, 1); after(lambda z: z.fill(s), x)
after(fill_diagonal, x, -1); after(fill_diagonal, x.T, v); after(fill_diagonal, x, v); after(lambda z: z.__imul__(v), x)
"""
PRODUCTS = """
x @ v; u @ x; v @ v; x @ y.T; t @ q; t @ x.T; x @ q; v @ q; A @ v; j.T @ n; b @ b.T; e @ x.T; e.T @ e
x[:, :1] @ v[None]; dot(x, v); x.dot(q); dot(s, x); inner(x, t); vdot(x, y); outer(u, x); linalg.outer(u, v)
linalg.matmul(x, v); vecdot(x, v); linalg.vecdot(x, y, axis=0); tensordot(t, x, (0, 0))
tensordot(t, x, ([0, 2], [0, 1])); tensordot(u, v, 0); tensordot(q, q[0]); linalg.tensordot(x, v, axes=1); kron(x, v)
cross(x, v); linalg.multi_dot([u, x, q[0]]); einsum("ij,kj->ik", x, y); einsum("ij", x); einsum("ji", x)
einsum("ij->", x); einsum("bii->bi", q); einsum("bii", q); einsum("...j, j", t, v)
einsum("bi,bij,bj->b", x, q, y, optimize=True); einsum("b...,b...->...", t, x[:, None]); einsum("i,j,->ji", u, v, s)
einsum("ij,ij->j", x, v[None]); einsum("ij,jk->i", n, q[0]); add.outer(u, v); subtract.outer(x, v); multiply.outer(s, v)
divide.outer(v, p); maximum.outer(u, v), minimum.outer(u, v); equal.outer(i, i), not_equal.outer(i, j)
less.outer(u, v), greater.outer(u, v), logical_and.outer(m, m); linalg.norm(x); linalg.norm(x, axis=1, keepdims=True)
linalg.norm(v, 1); linalg.norm(x, 3, 0); linalg.norm(x, inf, 1); linalg.norm(v, -inf); linalg.norm(n, 0, 1)
linalg.norm(x, "fro"); linalg.norm(x, 1); linalg.norm(t, -inf, (2, 0)); linalg.norm(x * 0, axis=1)
linalg.vector_norm(x, ord=1); linalg.vector_norm(t); linalg.matrix_norm(t); linalg.trace(q)
linalg.diagonal(q, offset=1); linalg.solve(q, v); linalg.solve(q, x[..., None]); linalg.solve(q[0], t.mT); linalg.inv(q)
linalg.det(q - 2); linalg.slogdet(q - 2).logabsdet; linalg.slogdet(q)[0]; linalg.cholesky(q @ q.mT + q / 9)
linalg.cholesky(q @ q.mT, upper=True); linalg.matrix_power(q / 3, 5); linalg.matrix_power(q, -1)
linalg.matrix_power(q, 0); linalg.inv(n[:3]); linalg.solve(f[:3], f[0]); linalg.eigh(q); linalg.eigvalsh(q, "U")
linalg.svd(q); linalg.svd(x, False); linalg.svd(t, full_matrices=False).Vh; linalg.svdvals(t)
linalg.qr(x); linalg.qr(q).Q
linalg.pinv(t); linalg.pinv(x); linalg.norm(x, 2); linalg.norm(t, "nuc", (2, 0), True); linalg.norm(x, -2)
"""
if hasattr(np, "matvec"):
    PRODUCTS += "matvec(q, x); vecmat(x, q)"
CASES = cases(ARITHMETIC + REDUCTIONS + SORTING + SHAPES + INDEXING + WRITING + PRODUCTS)

# NumPy refuses each of these, and so must a trace.
MISTAKES = cases("""
x + u; x @ y; s @ v; x[:, :1] @ y; x.reshape(5); x.reshape(-1, -1); x.reshape(-1, 5); sum(x, 2); sum(x, (0, 0))
np.max(e, 0); x[4]; x[0, 0, 0]; x[u]; x[1.5]; x[v > 0]; x[..., ...]; x[[4]]; x[i, [0, 1]]; x[::0]; concatenate([x, v])
stack([x, v]); concatenate([x, y.T]); split(x, 3); squeeze(x, 0); transpose(x, (0, 0)); broadcast_to(x, (3,))
einsum("ij,ij", x, y.T); einsum("ij->k", x); einsum("ii", x); einsum("i,i->", x, x); einsum("ij,ij->", x, t[:, 0, :2])
tensordot(x, y, 1); pad(x, -1); written(x, 0, u); written(x, i, u); written(x, m, u)
after(lambda z: z.__iadd__(0.5), i); after(lambda z: z.__iadd__(x), v); b - b; -b; x & 1; n + 300; argmax(e, 0)
take_along_axis(x, i, 1); take(x, i, mode="nearest"); diag(t); linalg.inv(x); linalg.norm(v, "fro"); quantile(x, 2)
average(x, weights=v); tile(x, -1); repeat(x, -1); diff(x, -1); insert(u, 9, 1); after(copyto, i, u); len(s)
expand_dims(x, 4); roll(x, 1, 2); swapaxes(x, 0, 2); bincount(u, minlength=2); cumsum(x, 2)
""")


def compiled(case):
    """The case as a function of a dict of arrays, and those arrays."""
    arrays = {name: ARRAYS[name] for name in compile(case, "", "eval").co_names if name in ARRAYS}
    arrays |= {name: ARRAYS[name] for name in ARRAYS if f"({name})" in case or f", {name})" in case}
    return (lambda given: eval(case, NAMES | given)), arrays


def plainly(function, arrays):
    with warnings.catch_warnings(action="ignore"):
        return function(arrays)


def traced_and_run(function, arrays):
    graph = sp.trace(lambda given: function(given), arrays)
    found = evaluate(graph, {f"given/{name}": array for name, array in arrays.items()})
    for value, array in zip(graph.outputs, found, strict=True):
        assert value.dtype == array.dtype
        assert all(declared in (None, size) for declared, size in zip(value.shape, array.shape, strict=True))
    return found


def assert_same(found, wanted):
    for a, b in zip(found, map(np.asarray, tree.flatten(wanted).values()), strict=True):
        tolerance = 1e3 * np.finfo(b.dtype).eps if b.dtype == float else {"f": 1e-5, "e": 4e-3}.get(b.dtype.char, 0)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_values_and_two_derivatives(case):
    function, arrays = compiled(case)
    assert_same(traced_and_run(function, arrays), plainly(function, arrays))

    floats = {name: array for name, array in arrays.items() if array.dtype == float}
    if not floats or "odd" in floats:
        return

    def total(params):
        given = {name: sp.asarray(array) for name, array in (arrays | params).items()}
        leaves = [sp.asarray(leaf) for leaf in tree.flatten(function(given)).values()]
        return sum((np.sin(leaf + np.cumsum(np.ones_like(leaf)).reshape(leaf.shape)).sum() for leaf in leaves), 0.0)

    def slope(params):
        return sum((g * pattern(*g.shape)).sum() for g in sp.grad(total)(params).values())

    assert_gradient(lambda params: plainly(total, params), floats, sp.grad(total)(floats))
    assert_gradient(slope, floats, sp.grad(slope)(floats))


@pytest.mark.parametrize("start", range(0, len(CASES), 100))
def test_pieces_of_the_batch_give_the_same(start):
    functions = [compiled(case)[0] for case in CASES[start : start + 100]]
    graph = sp.trace(lambda given: [function(given) for function in functions], ARRAYS)
    with sp.Cluster.inline(3) as cluster, sp.Session(graph, devices=cluster, strategy=sp.Strategy(3)) as session:
        found = iter(session.run({f"given/{name}": array for name, array in ARRAYS.items()}))
    for function in functions:
        wanted = plainly(function, ARRAYS)
        assert_same([next(found) for _ in tree.flatten(wanted)], wanted)


def with_unknown_size(x, axis):
    """The same array, through a mask that keeps all of an axis."""
    x = sp.asarray(x)
    return np.compress(sp.asarray(np.ones(x.shape[axis], bool)), x, axis) if x.ndim and x.size else x


def with_gradient(function, given):
    def total(floats):
        return sum(
            (np.sin(sp.asarray(leaf) + 0.5).sum() for leaf in tree.flatten(function(given | floats)).values()), 0.0
        )

    floats = {name: x for name, x in given.items() if x.dtype == float and "odd" not in given}
    return function(given), [g + np.zeros(()) for g in sp.grad(total)(floats).values()] if floats else []


@pytest.mark.parametrize("axis", [0, -1])
def test_a_size_that_depends_on_data_gives_the_same_or_is_refused(axis):
    refusals = {}
    for case in (case for case in CASES if case != "squeeze(x[:1, None])"):  # it keeps such an axis
        function, arrays = compiled(case)

        def masked(given, function=function):
            return function({name: with_unknown_size(x, axis) for name, x in given.items()})

        try:
            found = traced_and_run(partial(with_gradient, masked), arrays)
        except sp.TraceError as error:
            refusals[case] = str(error)
        else:
            assert_same(found, traced_and_run(partial(with_gradient, function), arrays))
    assert len(refusals) < len(CASES) / 6
    assert not {case: message for case, message in refusals.items() if "NoneType" in message}


@pytest.mark.parametrize("case", MISTAKES)
def test_what_numpy_refuses_is_refused(case):
    function, arrays = compiled(case)
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)):
        function(arrays)
    with pytest.raises(sp.TraceError):
        sp.trace(function, arrays)


LATE_MISTAKES = cases("""
x[i + 2]; x[i - 4]; x[n]; written(x, i + 2, 0); x[m][3]; x[m] + y; linalg.inv(q * 0); repeat(u, i); x[m].reshape(2, 4)
x[m].reshape(k, 3); broadcast_to(x[m], (k, 3))
""")


@pytest.mark.parametrize("case", LATE_MISTAKES)
def test_what_only_the_values_show_fails_the_step(case):
    function, arrays = compiled(case)
    with pytest.raises((ValueError, IndexError)):
        function(arrays)
    with pytest.raises(sp.StepError):
        traced_and_run(function, arrays)


@pytest.mark.parametrize("name", [*UFUNC_OPS, "where"])
def test_promotion(name):
    function = getattr(np, name) if name != "where" else lambda a, b: np.where([True, False], a, b)
    arrays = [np.array([1, 3]).astype(code) for code in "?Bilefd"]
    others = [[*arrays[::2], np.array([2, 1], np.uint64), 2, 2.5, True, np.float64(2)]] * (
        getattr(function, "nin", 2) - 1
    )
    valid = []
    for arguments in itertools.product(arrays, *others):
        try:
            valid.append((arguments, plainly(lambda given: function(*given), arguments)))
        except TypeError:
            with pytest.raises(sp.TraceError):
                sp.trace(lambda rest=arguments[1:]: function(sp.asarray(arguments[0]), *rest))  # noqa: B023
    graph = sp.trace(lambda: [function(sp.asarray(first), *rest) for (first, *rest), _ in valid])
    assert_same(evaluate(graph, {}), [wanted for _, wanted in valid])


def test_the_cases_reach_everything_that_is_registered(monkeypatch):
    unused = {(k, key) for k, table in enumerate((FUNCTIONS, UFUNCS, METHODS)) for key in table}
    unused -= {(1, name) for name in ("matvec", "vecmat") if not hasattr(np, name)}

    def noting(entry, implementation, /, *args, **kwargs):
        unused.discard(entry)
        return implementation(*args, **kwargs)

    for k, table in enumerate((FUNCTIONS, UFUNCS, METHODS)):
        for key, implementation in table.items():
            monkeypatch.setitem(table, key, partial(noting, (k, key), implementation))
    sp.trace(lambda given: [compiled(case)[0](given) for case in CASES], ARRAYS)
    assert not unused


def test_every_op_that_numpy_reaches_can_be_differentiated_and_split():
    graph = sp.trace(lambda given: [compiled(case)[0](given) for case in CASES], ARRAYS)
    for node in graph.nodes:
        op = OPS[node.op]
        if node.inputs:
            assert op.kernel and op.axes, node
            assert op.gradient or all(value.dtype.kind != "f" for value in node.outputs), node
            axes = op.axes(*node.inputs, **node.attrs)
            ranks = [len(value.shape) for value in (*node.inputs, *node.outputs)]
            assert [len(labels) for labels in (*axes.inputs, *axes.outputs)] == ranks, node


def test_a_convolution_copies_whole_rows_of_its_input():
    def convolve(x, w):
        return np.einsum("bhwcij,ijcd", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2)), w)

    graph = simplify(sp.trace(convolve, np.ones((2, 6, 6, 8)), np.ones((3, 3, 8, 4))))
    assert {node.outputs[0].shape[-1] for node in graph.nodes if node.op == "Concat"} == {8}


def test_a_gradient_has_its_variables_dtype():
    grads = sp.grad(lambda p: (p["f"] * p["h"] * ARRAYS["x"]).sum())({name: ARRAYS[name] for name in "fh"})
    assert_close(
        grads, {"f": (ARRAYS["h"] * ARRAYS["x"]).astype("f"), "h": (ARRAYS["f"] * ARRAYS["x"]).astype("e")}, 1e-3
    )
