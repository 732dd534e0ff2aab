"""What `signatures.py` passes for each parameter, and what it may not ask of each function."""

import functools
import re

#: Holes that are filled with other holes. `signatures.py` makes the arrays and the numbers.
HOLES = {
    "bool": "True; False",
    "share": "0; 1; 0.5; 0.25; 0.3; 0.9; [0.75, 0.125]; [[0.5], [1]]; np.float32(0.375)",
    "arrays": "[<same>, <same>]; (<same>, <x>); [<same>]; <same>; [<same>, <x>, <same>]",
    "slice": ":; ::-1; <int>:; :<int>; <int>:<int>; <int>:<int>:<int>; ::2",
    "entry": "<slice>; <slice>; <int>; <index>; <index>; <flags>; <mask>; None; ...; <bool>",
    "place": "<slice>; <int>; <index>; <flags>; ...",
    "key": "<entry>; <entry>, <entry>; <entry>, <entry>, <entry>; ()",
    "operator": "+; -; *; /; //; %; **; @; &; |; ^; <<; >>",
    "comparison": "==; !=; <; <=; >; >=",
    "binary": """add; add; multiply; maximum; minimum; fmax; subtract; logical_and; logical_xor;
        bitwise_or; logaddexp; hypot; gcd; equal; divide; floor_divide; copysign""",
    "folding": """; ; axis=<axis>; axis=<axis>, dtype=<dtype>; axis=None""",
    "reducing": """<folding>; <folding>; axis=<axes>, keepdims=True; initial=<scalar>;
        where=<mask>; initial=<scalar>, where=<mask>""",
    "subscripts": """'i,i'; 'ij,jk'; 'ij,ij->i'; '...i,...i'; 'i,j->ji'; 'ij,j'; '...,...';
        'ijk,kj->i'; 'ii,i->i'; ',i'""",
    "law": "gamma; chi2; lognorm; t",
    "bare_law": "norm; uniform; expon; laplace; logistic; cauchy",
    "count_law": "poisson; bernoulli",
    "tail": "pdf; logpdf; cdf; logcdf; sf; logsf",
    "count_tail": "pmf; logpmf; cdf; logcdf; sf; logsf",
    "positive": "0.5; 3; <counts> + np.float64(0.25)",
    "format": "csr_array; csc_matrix; coo_array",
    "sparse": """scipy.sparse.<format>((<line>, (<counts>, <counts>)), (3, 3));
        scipy.sparse.diags([<line>, 2.0], [0, 1], (3, 3))""",
    "knots": "np.cumsum(np.add(<counts>, 0.5))",
    "kind": "'linear'; 'nearest'; 'cubic'",
    "fill": "'extrapolate'; 2; (0, 1.5)",
    "ends": "'not-a-knot'; 'natural'; ((1, 2), 'clamped')",
    "piece": "<scalar>; np.negative; lambda v: v * 2",
}
#: These are drawn as parts of expressions, since what they take or give is an object.
IN_EXPRESSIONS = r"sparse|interpolate|solve_ivp"
#: What has no signature.
EXPRESSIONS = """<same> <operator> <x>; <x> <operator> <same>; <same> <operator> <scalar>;
    <scalar> <operator> <scalar>; <array>[...] <operator>= <x>; <same> <comparison> <x>;
    <scalar> <comparison> <same>; -<same>; +<same>; ~<same>; abs(<same>); divmod(<same>, <x>);
    <array>[<key>]; <array>[<entry>]; <array>[<entry>, <entry>]; <array>[<key>] = <x>;
    <array>[<key>] = <scalar>; <array>[<entry>] = <x>; <array>[<key>] += <x>; <array>.flat[<place>];
    <array>.flat[<place>] = <x>; (<same>).T; (<same>).mT; (<same>).real; (<same>).imag;
    (<same>).nbytes; <array>.real = <array>; <array>.imag = 2; <scalar> in <array>; round(<scalar>);
    round(<scalar> + 0, <int>); int(<x>); float(<x>); bool(<x>); complex(<x>); len(<array>);
    np.<binary>.reduce(<same>, <reducing>); np.<binary>.accumulate(<same>, <folding>);
    np.<binary>.reduceat(<same>, np.array(<counts>), <folding>); np.<binary>.outer(<same>, <x>);
    np.<binary>.at(<array>, <index>, <x>); np.negative.at(<array>, <index>); np.r_[<x>, <x>];
    np.r_[<int>:<int>, <scalar>]; np.c_[<same>, <same>]; np.mgrid[<int>:<int>, 0:1:3j];
    np.ogrid[<int>:<int>:0.5, :<count>]; np.vectorize(lambda u, v: u * v)(<same>, <x>);
    np.vectorize(lambda u: (u > 0, u / 2))(<same>);
    scipy.stats.<law>.<tail>(<same>, <positive>); scipy.stats.<law>(<positive>, <x>).<tail>(<same>);
    scipy.stats.<count_law>.<count_tail>(<same>, <share>);
    scipy.stats.<bare_law>.<tail>(<same>, <x>);
    scipy.stats.beta.<tail>(<same>, <positive>, <positive>); scipy.stats.<bare_law>.ppf(<share>);
    scipy.stats.binom.<count_tail>(<same>, <counts>, <share>);
    scipy.stats.nbinom(<positive>, <share>).<count_tail>(<same>);
    scipy.stats.multivariate_normal.logpdf(<x>, np.real(<line>), np.real(<definite>));
    scipy.stats.dirichlet.logpdf(<share>, [<positive>, 2, 3]); <sparse> @ <x>; <x> @ <sparse>;
    (<sparse> * <scalar> - <sparse>.T).toarray(); <sparse>.tocsc().diagonal(<int>); <sparse>.sum();
    scipy.sparse.linalg.cg(np.real(<definite>), <line>, rtol=1e-13)[0];
    scipy.interpolate.interp1d(<knots>, <line>, <kind>, -1, True, False, <fill>)(np.real(<x>));
    scipy.interpolate.CubicSpline(<knots>, <line>, 0, <ends>)(np.real(<x>), <count>);
    scipy.interpolate.RegularGridInterpolator([<knots>], <line>, 'linear', False, None)(<sorted>);
    scipy.integrate.solve_ivp(lambda t, y: np.sin(t * y.real), (0, <int>), <line>).y"""

#: Parameters, then their forms. `f.p` is `p` of the functions that match `f`; the last entry wins.
#: A parameter with no forms is left out: SciPy's ufuncs corrupt the heap if given `where`.
FORMS = r"""
a ar ar1 arr ary array A m x1 self f filt element object prototype z a1 u in1 XA sample val x value
    real p c y seq_of_zeros: <same>
b a2 ar2 x2 v vals values src fill_value test_elements in2 XB prepend append to_begin to_end a_min
    a_max min max default where.x where.y other start stop corrcoef.y cov.y fill_diagonal.val
    trapezoid.x power.p logn.n: <x>
initial left right nan posinf neginf dx d imag fill.value base arange.stop start_or_stop: <scalar>
keepdims endpoint retstep sparse increasing return_index return_inverse return_counts return_sign
    return_indices equal_nan invert density returned rowvar bias full full_matrices compute_uv upper
    lower unit_diagonal transposed eigvals_only check_finite include_initial wrap inplace tensor
    subok stable angle.deg digitize.right cov: <bool>
k offset decimals rollaxis.start step: <int>
edge_order: 1; 2; 3
N M n num ddof correction minlength ndmin ndim count deg poly.*.m .*_indices.m ind: <count>
axis: <axis>; <axis>; <axis>; <axes>; None; <int>
axis1 axis2 axisa axisb axisc source destination: <axis>; 0; -1; 1; <axes>
axes: <axes>; <axes>; None; <count>; (<axes>, <axes>)
shape new_shape dims dimensions reps window_shape s: <shape>; <shape>; <count>; (<count>, <count>)
reshape.shape: <shape>; -1; (<count>, -1); (-1, <count>, 1)
dtype to from_ int_type: <dtype>; <dtype>; <dtype>; float; int; None
order: 'C'; 'F'; 'A'; 'K'; None
casting: 'no'; 'equiv'; 'safe'; 'same_kind'; 'unsafe'; 'unsafe'
copy: True; False; None
out: <out>
where mask condition: <mask>; <mask>; <mask>; <flags>; <array>
mean: np.real(<same>); np.real(<scalar>)
.*split.ary piecewise.x (delete|insert).arr: <array>
[fa]weights: <counts>
bfloat16.value: <scalar>
fromiter.dtype: <dtype>
dst (put|place|putmask|put_along_axis|fill_diagonal).(a|arr|self): <array>
arrays tup keys choices choicelist: <arrays>
arys xi args common_type.arrays result_type.*: <same>; <same>, <x>; <line>, <flags>
block.arrays: <arrays>; [[<same>, <same>], [<same>, <same>]]; [[<x>], [<x>]]
broadcast_shapes.args: <shape>, <shape>; <count>, <shape>
condlist: [<mask>, <mask>]; [<mask>]; <mask>
piecewise.condlist: [<array> > 0, <array> < 1]; [<array> > 0]; <array> > 0
funclist: [<piece>]; [<piece>, <piece>]; [<piece>, <piece>, <piece>]
indices put.ind kth shift bincount.x choose.(a|self): <index>; <index>; <int>; <mask>
obj: <index>; <int>; <flags>; np.s_[<slice>]
repeats indices_or_sections: <counts>; <count>
multi_index: (<index>, <index>); [<counts>]; <index>
weights w logsumexp.b: <weights>
mode: 'raise'; 'wrap'; 'clip'
(np|signal).*(convolve|correlate).*.mode: 'full'; 'same'; 'valid'
qr.mode: 'reduced'; 'complete'; 'r'
pad_width: <count>; (<count>, <count>); [(1, 2), (0, <count>)]; <counts>
pad.mode: 'edge'; 'wrap'; 'reflect'; 'symmetric'; 'mean'; 'median'; 'maximum'; 'linear_ramp'
pad.kwargs: constant_values=<x>; end_values=<x>; stat_length=<count>; reflect_type='odd'
(sum|prod|max|min).kwargs: keepdims=True; initial=<scalar>; where=<mask>, initial=<scalar>
(mean|var|std).kwargs: keepdims=True; where=<mask>
q: <share>
.*percentile.q: 0; 100; 50; 30; 12.5; [25, 90]; <counts>
method: 'linear'; 'lower'; 'higher'; 'nearest'; 'midpoint'; 'inverted_cdf'; 'inverted_cdf'; 'hazen';
    'averaged_inverted_cdf'; 'closest_observation'; 'weibull'; 'median_unbiased'
bins: <count>; <sorted>; <sorted>; (<count>, <sorted>); np.flip(<sorted>)
range: (-1, 2); (<scalar>, <scalar>)
histogram(2d|dd).range: [(-1, 1), (0, 2.5)]; [(<scalar>, 2)]
interp.x: np.real(<x>)
xp: np.real(<sorted>)
searchsorted.(a|self): <sorted>
fp polyfit.x polyint.k: <line>; <x>
period rtol atol tol: 0.3; 2; <weights>
discont rcond pinv.rtol: 0.3; 1e-3; -1
isin.kind: 'sort'; 'table'; None
(hfft|ifft2|irfft2|vecmat).out:
poly(div|int|der|mul).(u|v|p|a.): <line>
side: 'left'; 'right'
(.*sort|.*partition).kind: 'stable'; None
norm: 'ortho'; 'forward'; 'backward'
ord cond.p: None; 1; 2; -1; -2; 0; 3; 0.5; inf; -inf; 'fro'; 'nuc'
UPLO: 'L'; 'U'
trans: 0; 1; 2
assume_a: 'gen'; 'sym'; 'her'; 'pos'; 'lower triangular'
subset_by_index: (0, <count>)
indexing: 'ij'; 'xy'
bitorder: 'big'; 'little'
trim: 'f'; 'b'; 'fb'
boundary: 'fill'; 'wrap'; 'symm'
metric: 'cityblock'; 'sqeuclidean'; 'chebyshev'; 'cosine'
fillvalue: 0; 2; 1.5
requirements: 'C'; 'F'; 'W'; ['F', 'W']
to_device.device: 'cpu'
varargs: ; <scalar>; <sorted>; <scalar>, <sorted>
operands: <subscripts>, <x>, <x>; 'ii->i', <same>; '...->...', <same>; 'ij->j', <same>
einsum.kwargs: dtype=<dtype>; order='F'; casting='unsafe', dtype=<dtype>
optimize: <bool>
function: lambda *v: sum(v); lambda u, v: u > v
func1d: np.sort; np.sum; np.diag; lambda v: v[::-1]
func: np.sum; np.cumsum
iter: <line>; iter(<line>)
(apply_along_axis|piecewise).args ndarray.offset as_strided.shape .*(sort|partition).order:
special.*.where:
item.args: ; <int>; <int>, <int>
view.args: ; <dtype>; <dtype>
(pdf|logpdf|cdf|sf|ppf).args: ; <x>; <x>, <x>
transpose.axes: <axes>; None
(inv|det|slogdet|solve|solve_triangular|cholesky|cho_factor|eig.*|lu_factor|matrix_power).a
    cond.x expm.A eig.*.b: <definite>
matrix_power.n: <int>
c_and_lower: scipy.linalg.cho_factor(<definite>, <bool>)
lu_and_piv: scipy.linalg.lu_factor(<definite>)
betainc.*\.x[123]: <weights>; <share>
input: <array>; <array> * 1.0; <array> * 1.0
output: None; None; float; np.float32
ndimage.*.weights: <array>; np.real(<array>)
ndimage.*1d.weights: <line>; [1, 2, 4]; [0.5, 0]
ndimage.*.mode: 'reflect'; 'constant'; 'nearest'; 'mirror'; 'wrap'; 'grid-wrap'; 'grid-constant'
cval: <scalar>; 1.5
origin radius size: <count>; 1; 2
origin: 0; -1; 1
sigma truncate: 0.7; 2; <share>; np.clip(np.nan_to_num(np.real(<scalar>)), 0, 3)
gaussian.*.order: 0; 1; 2
coordinates: np.indices(<shape>) * 1.3 - 2; [np.real(<x>)]; [<line>, <line>]
map_coordinates.order: 1
signal.*.method: 'auto'; 'direct'; 'fft'
lfilter.[ab]: <line>; [1, 0.5]; [2.0]; [1, -0.25, 0.125]
zi: <x>; [1.0]; np.ones(2)
d[cs]tn?.type: 1; 2; 3; 4
orthogonalize prefilter: <bool>
workers plan r?fftfreq.xp:
(solve_sylvester|solve_.*_lyapunov|sqrtm).[abqA]: <definite>; <square>
solve_.*_lyapunov.a solve_sylvester.[ab] sqrtm.A: <definite>
solve_discrete_lyapunov.method: None; 'direct'
l_and_u: (1, 1); (0, 1); (2, 0); (0, 0)
ab: [<line>, np.add(<line>, 20), <line>]; [<line>, np.add(<line>, 20)]; np.add([<line>], 20)
solveh?_banded.b: <line>; <x>
(eig|eigvals).(b|left|right|homogeneous_eigvals):
(simpson|cumulative_trapezoid).x: <sorted>; <same>
cumulative_trapezoid.initial: 0; None
overwrite_.* assume_unique (?<!np.)(any|all).out:
"""
#: These get no NaN, infinity or extreme integer: LAPACK may hang, or the sizes fill the memory.
FINITE = r"linalg\.(?!.*norm|cross|matmul|outer|trace)|roots|poly$|polyfit|arange|fft|beta|binom"
#: These may round in the dtype of an operand, whatever that of the result.
MIXED = r"out=|scipy|fft|(var|std)\(.*dtype|l(in|og)space|gradient|polydiv"
#: These may come back as copies of an argument, as docs/limits.md says.
COPIED = r"(?s)\.view\((?!')|(reshape|ravel).*(:[a-z]|clip)|:[a-z].*(reshape|ravel)"
#: These take the smallest arrays by paths of their own, which skip checks or give other dtypes.
SIZEABLE = r"scipy.linalg|unpackbits|bincount|choose|gradient|nan(mean|var|std|max|min)|histogramdd"
#: The calls that are known to differ, and are not made.
KNOWN = r"""(?x) (fft|oaconv|ravel_multi|gradient|lexsort).*[ =(]\(\)  # No axes at all.
    | choose.*(out=|\)\]?, \().*'(wrap|clip)'  # NumPy is wrong unless `out` is in C order.
    | round\(.*(-|clip).*,[ ](out=)?\(  # NumPy cannot round integers into `out`.
    | (equal|less|greater).*'equiv' | (item\(\)|j\)).*'unsafe'  # rlx raises TypeError.
    | ndimage.*broadcast_to  # SciPy's filters misread an axis whose stride is zero.
    | where=\w+\.item | \.at\(np.broadcast_to  # rlx raises ValueError.
"""
#: A zero has either sign after a sum in any order, or as the greater of two zeros.
ANY_ZERO = (
    r"max|min|clip|linalg|fft|@|reduce|sort|median|quantile|percentile|unique|1d|scipy|dot|inner"
)
#: What is made of a result of which NumPy leaves something open.
SETTLED = {
    r"empty|ndarray": "r[...] = 0",
    r"ndenumerate": "r = list(r)",
    r"[if]info": "r = r.min, r.max, r.bits",
    r"longlong": "r = np.asarray(r).astype(r.dtype.name)",
    r"(?<!np)\.partition": "a.fill(0)",
    r"unique_values": "r = np.sort(r)",
    r"argsort(?!.*stable)|argpartition": "r = np.sort(r, None)",
    r"np.partition|eigvals\(|roots": "r = np.sort(abs(r + 0.0), None)",
    r"eigh?\((?!.*only=True)": "r = np.sort(abs(r[0]), None), r[1].shape, r[1].dtype",
    r"svd\((?!.*uv=False)": "r = r[1], r[0].shape, r[2].shape, r[0].dtype",
    r"^scipy.linalg.cho_factor": "r = np.tril(r[0]) if r[1] else np.triu(r[0]), r[1]",
    r"einsum_path": "r = r[0]",
}


@functools.cache
def forms(function, parameter):
    found = []
    for entry in re.split(r"\n(?=\S)", FORMS.strip()):
        names, _, text = entry.partition(":")
        for name in names.split():
            if re.fullmatch(rf"(.*\.)?({name})", f"{function}.{parameter}"):
                found = [form.strip() for form in text.split(";")]
    return found


def settled(function, text):
    return next((line for names, line in SETTLED.items() if re.search(names, text)), "")
