import hypothesis
import pytest
import torch
from hypothesis import strategies

import dryfit
from dryfit import operators as ops

Structure = ops.Structure


def bands(diagonal, lower, upper):
    return diagonal.diag() + lower.diag(-1) + upper.diag(1)


def shifted(matrix):
    return matrix + 3 * len(matrix) * torch.eye(len(matrix))


def gram(matrix):
    return shifted(matrix @ matrix.T)


def stencil(parameters, vector):
    return (parameters[0] + 8) * vector - vector.roll(1)


class Rotation(ops.LinearOperator):
    def __init__(self, weights):
        super().__init__(len(weights), len(weights), [weights])

    def apply(self, parameters, vector):
        return parameters[0].exp() * vector.roll(1)

    def factorize(self, parameters):
        weights = parameters[0].exp()
        return lambda b, transposed: b.roll(1) / weights if transposed else (b / weights).roll(-1)


N = 12
TURN = torch.eye(N, dtype=torch.float64).roll(1, 0)
BANDS = [(N,), (N - 1,), (N - 1,)]
# For each kind: the shapes of theta, the operator, and its matrix written with torch alone.
KINDS = {
    "dense": ([(N, N)], ops.dense, lambda a: a),
    "positive definite": ([(N, N)], lambda a: ops.dense(gram(a), Structure.positive_definite), gram),
    "lower": (
        [(N, N)],
        lambda a: ops.dense(shifted(a).tril(), Structure.lower_triangular),
        lambda a: shifted(a).tril(),
    ),
    "upper": (
        [(N, N)],
        lambda a: ops.dense(shifted(a).triu(), Structure.upper_triangular),
        lambda a: shifted(a).triu(),
    ),
    "diagonal": ([(N,)], ops.diagonal, torch.diag),
    "tridiagonal": (BANDS, ops.tridiagonal, bands),
    "block diagonal": ([(3, 4, 4)], ops.block_diagonal, lambda blocks: torch.block_diag(*blocks)),
    "low rank": ([(N, 2), (N, 2), (N,)], ops.low_rank, lambda u, v, d: u @ v.T + d.diag()),
    "full rank": ([(N, N + 5), (N, N + 5)], ops.low_rank, lambda u, v: u @ v.T),
    "function": ([(N,)], lambda d: ops.function(stencil, N, N, [d]), lambda d: (d + 8).diag() - TURN),
    "closure": (
        [(N, N)],
        lambda a: ops.function(lambda _, x: gram(a) @ x, N, N, structure=Structure.positive_definite, like=a),
        gram,
    ),
    "subclass": ([(N,)], Rotation, lambda w: w.exp().diag() @ TURN),
    "sum": ([(N, N), (N,)], lambda a, d: ops.dense(a) - ops.diagonal(d), lambda a, d: a - d.diag()),
    "product": ([(N, N), *BANDS], lambda a, *b: ops.dense(a) @ ops.tridiagonal(*b), lambda a, *b: a @ bands(*b)),
    "scaled": ([(), (N, N)], lambda s, a: s * (ops.dense(a) * 0.5), lambda s, a: s * a * 0.5),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("method", ["mv", "inv"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_match_dense_algebra(kind, method, transposed):
    torch.manual_seed(0)
    shapes, operator_of, matrix_of = KINDS[kind]
    vector, weights, *theta = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [N, N, *shapes])
    operator, matrix = operator_of(*theta), matrix_of(*theta)
    if transposed:
        operator, matrix = operator.T, matrix.T
    ours = operator.mv(vector) if method == "mv" else operator.inv(vector, rtol=1e-12)
    dense = matrix @ vector if method == "mv" else torch.linalg.solve(matrix, vector)
    for got, wanted in zip(
        *([output, *torch.autograd.grad(output @ weights, [vector, *theta])] for output in (ours, dense)), strict=True
    ):
        assert (got - wanted).norm() <= 1e-10 * wanted.norm()


@pytest.mark.parametrize("solver", ["lu", "cholesky", "cg", "gmres"])
def test_any_solver_can_be_chosen(solver):
    torch.manual_seed(0)
    matrix, b = gram(torch.randn(60, 60, dtype=torch.float64)), torch.randn(60, dtype=torch.float64) * 1e-200
    solution = ops.dense(matrix).inv(b, solver=solver, restart=5)
    torch.testing.assert_close(solution * 1e200, torch.linalg.solve(matrix, b * 1e200), rtol=0, atol=1e-10)


@hypothesis.given(strategies.integers(1, 30), strategies.integers(0, 1000), strategies.booleans())
def test_tridiagonal_solves_need_no_dominant_diagonal(half, seed, hollow):
    torch.manual_seed(seed)
    size = 2 * half - (not hollow)
    diagonal, lower, upper, b = (torch.randn(n, dtype=torch.float64) for n in (size, size - 1, size - 1, size))
    matrix = bands(diagonal * (not hollow), lower, upper)
    x = ops.tridiagonal(matrix.diagonal(), lower, upper).inv(b)
    assert (matrix @ x - b).norm() <= 1e-14 * matrix.norm() * x.norm()


def test_rectangular_operators_multiply():
    blocks, left, right = torch.randn(2, 3, 4), torch.randn(8, 2), torch.randn(5, 2)
    operator = ops.block_diagonal(blocks) @ ops.low_rank(left, right)
    torch.testing.assert_close(operator.T.as_matrix().T, torch.block_diag(*blocks) @ left @ right.T)


@pytest.mark.parametrize("small", [1e-3, 1e-6, 1e-8, 1e-20, 1e-42])
@pytest.mark.parametrize("size", [3, 40])
def test_a_small_diagonal_costs_a_low_rank_solve_no_digits(size, small):
    torch.manual_seed(0)
    left, right, diagonal = torch.eye(size, 3) + torch.randn(size, 3) / 20, torch.eye(size, 3), torch.ones(size)
    diagonal[: 3 if size == 3 else 1] = small
    b, weights = torch.randn(size, requires_grad=True), torch.randn(size)
    matrix = (left @ right.T + diagonal.diag()).double()
    assert torch.linalg.cond(matrix) < 5
    x = ops.low_rank(left, right, diagonal).inv(b)
    for got, wanted in [
        (x, torch.linalg.solve(matrix, b.double())),
        (*torch.autograd.grad(x @ weights, b), torch.linalg.solve(matrix.T, weights.double())),
    ]:
        assert (got - wanted).norm() <= 5e-5 * wanted.norm()


def test_an_ill_conditioned_low_rank_solve_is_as_good_as_a_dense_one():
    torch.manual_seed(0)
    factor, diagonal, b = torch.randn(300, 8), torch.full((300,), 0.01), torch.randn(300)
    wanted = torch.linalg.solve(factor.double() @ factor.double().T + diagonal.diag(), b.double())
    dense = torch.linalg.solve(factor @ factor.T + diagonal.diag(), b)
    assert (ops.low_rank(factor, factor, diagonal).inv(b) - wanted).norm() <= (dense - wanted).norm()


def test_bad_scaling_is_not_singularity():
    matrix = torch.tensor([[1e12, 1e12], [1e-9, 2e-9]])
    torch.testing.assert_close(ops.dense(matrix).inv(matrix @ torch.ones(2)), torch.ones(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.dense(torch.ones(3, 3)),
        lambda: ops.dense(torch.arange(1.0, 10).reshape(3, 3).double() / 7),
        lambda: ops.dense(torch.randn(40, 20) @ torch.randn(20, 40)),
        lambda: ops.dense(-torch.eye(3), Structure.positive_definite),
        lambda: ops.dense(torch.ones(3, 3).tril(-1), Structure.lower_triangular),
        lambda: ops.diagonal(torch.tensor([1.0, 0, 2])),
        lambda: ops.tridiagonal(torch.tensor([0.1, 0.8, 0.7]), -torch.tensor([0.1, 0.7]), -torch.tensor([0.1, 0.7])),
        lambda: ops.block_diagonal(torch.stack([torch.eye(2), torch.ones(2, 2)])),
        lambda: ops.low_rank(torch.randn(5, 2), torch.randn(5, 2)),
        lambda: ops.low_rank(torch.eye(3, 1), -torch.eye(3, 1), torch.ones(3)),
        lambda: 0.0 * ops.diagonal(torch.ones(3)),
        lambda: ops.function(lambda _, x: x - x.roll(1), 9, 9),
        lambda: ops.positive_definite(ops.function(lambda _, x: -x, 9, 9)),
    ],
)
def test_a_singular_operator_is_an_error(make):
    torch.manual_seed(0)
    operator = make()
    with pytest.raises(dryfit.Error, match="singular"):
        operator.inv(torch.ones(operator.rows, dtype=operator.dtype))


@pytest.mark.parametrize("solver", ["cg", "gmres"])
def test_a_solve_that_does_not_converge_is_an_error(solver):
    with pytest.raises(dryfit.Error, match="did not converge: at iteration 3"):
        ops.diagonal(torch.logspace(0, 4, 50)).inv(torch.ones(50), solver=solver, max_iterations=3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ops.dense(torch.ones(3)), "2 dimensions"),
        (lambda: ops.dense(torch.ones(2, 3)).mv(torch.ones(2)), "vector of 3"),
        (lambda: ops.dense(torch.ones(2, 3)).inv(torch.ones(2)), "square"),
        (lambda: ops.diagonal(torch.ones(3)).mv(torch.ones(3).double()), "float64"),
        (lambda: ops.diagonal(torch.ones(3)) + ops.diagonal(torch.ones(4)), "Cannot add"),
        (lambda: ops.tridiagonal(*[torch.ones(3)] * 3), "one shorter"),
        (lambda: ops.dense(torch.ones(3, 3), Structure.lower_triangular), "other half"),
        (lambda: ops.dense(torch.ones(3, 3).tril(), Structure.positive_definite), "not symmetric"),
        (lambda: ops.function(lambda _, x: x[1:], 3, 3).mv(torch.ones(3)), "vector of 3"),
        (lambda: ops.function(lambda _, x: None, 3, 3).mv(torch.ones(3)), "must return a tensor"),
        (lambda: ops.LinearOperator(3, 3).mv(torch.ones(3)), "must define apply"),
        (lambda: ops.diagonal(torch.ones(3)).inv(torch.ones(3), solver="gmrs"), "Did you mean gmres"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(dryfit.UsageError, match=message):
        misuse()


def test_a_gradient_that_would_be_wrong_is_refused():
    diagonal = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(ops.diagonal(diagonal).inv(torch.ones(3)).sum(), diagonal, create_graph=True)
    total = ops.diagonal(diagonal).inv(torch.ones(3)).sum()
    diagonal.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


def hermitian(matrix):
    return shifted(matrix @ matrix.mH)


COMPLEX_KINDS = {
    **{kind: KINDS[kind] for kind in KINDS if kind not in ("positive definite", "closure", "subclass")},
    "subclass": ([(N,)], Rotation, lambda w: w.exp().diag() @ TURN.cdouble()),
    "hermitian": ([(N, N)], lambda a: ops.dense(hermitian(a), Structure.positive_definite), hermitian),
    "by cg": (
        [(N, N)],
        lambda a: ops.sparse(torch.ones(N, N).nonzero().T, hermitian(a).flatten(), N, N, Structure.positive_definite),
        hermitian,
    ),
    "turned": ([(N, N)], lambda a: 2j * ops.dense(a), lambda a: 2j * a),
}


@pytest.mark.parametrize("kind", COMPLEX_KINDS)
def test_complex_operators_match_dense_algebra(kind):
    torch.manual_seed(0)
    shapes, operator_of, matrix_of = COMPLEX_KINDS[kind]
    vector, weights, *theta = (torch.randn(shape, dtype=torch.cdouble, requires_grad=True) for shape in [N, N, *shapes])
    for turn in (lambda a: a, lambda a: a.T, lambda a: a.H):
        for solving in (False, True):
            operator, matrix = turn(operator_of(*theta)), turn(matrix_of(*theta))
            ours = operator.inv(vector, rtol=1e-12) if solving else operator.mv(vector)
            dense = torch.linalg.solve(matrix, vector) if solving else matrix @ vector
            got, wanted = ([out, *torch.autograd.grad((out @ weights).real, [vector, *theta])] for out in (ours, dense))
            assert all((one - other).norm() <= 1e-9 * other.norm() for one, other in zip(got, wanted, strict=True))


@pytest.mark.parametrize("kind", dryfit._C.operator_kinds())
def test_a_complex_kind_takes_twice_the_bytes(kind):
    real, complex_ = (
        dryfit.analyze_operator(kind, 64, method="inv", dtype=dtype, samples=1) for dtype in ("float32", "complex64")
    )
    assert complex_.memory_bytes.output == 2 * real.memory_bytes.output == 8 * 64
    assert complex_.gradient.seconds.count == 1


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_a_sparse_matrix_matches_its_dense_form(layout):
    torch.manual_seed(0)
    dense = shifted(torch.randn(N, N, dtype=torch.float64) * (torch.rand(N, N) < 0.2)).requires_grad_()
    b = torch.randn(N, dtype=torch.float64)
    operator = ops.sparse(
        dense.detach().to_sparse(layout=layout, blocksize=(2, 2) if layout == torch.sparse_bsr else None)
    )
    torch.testing.assert_close(operator.T.as_matrix(), dense.T)
    values, indices = operator.parameters
    ops.with_parameters(operator, [values.requires_grad_(), indices]).inv(b).sum().backward()
    torch.linalg.solve(dense, b).sum().backward()
    torch.testing.assert_close(values.grad, dense.grad[tuple(indices)])


def test_a_sparse_matrix_is_sized_by_its_entries():
    memory = dryfit.analyze_memory(torch.eye(1000).to_sparse_csr(), "mv")
    assert (memory.argument, memory.output) == (1000 * (4 + 16) + 4000, 4000) and "sparse" in memory.assumptions[-1]
    huge = ops.sparse(
        torch.empty(2, 10**9, dtype=torch.int64, device="meta"), torch.empty(10**9, device="meta"), 10**8, 10**8
    )
    assert dryfit.analyze_grad_memory(huge, "inv").value_and_grad.output == 4 + 4 * 10**9
    with pytest.raises(dryfit.UsageError, match="outside the 2x2 matrix"):
        ops.sparse(torch.tensor([[0], [2]]), torch.ones(1), 2, 2)
    with pytest.raises(dryfit.UsageError, match="complex factor"):
        1j * huge
