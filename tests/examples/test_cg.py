"""Both solver examples. Most cases call their `main` inside a job that is running already."""

import gzip
import io
import re
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
import scipy.io
from layouts import mpiexec, on_layouts
from scipy import sparse
from support import ROOT

sys.path.append(str(ROOT / "examples"))
import cg
import sparse_rows
from cg_incomplete_cholesky import IncompleteCholesky

import asyncaccel as aa

DATA = ROOT.parent / "shared" / "data"
PROCESSES = ("1x1", "2x1", "3x1")
#: SciPy's `cg` with a Jacobi preconditioner.
ITERATIONS = {"bcsstk16": 197, "494_bus": 393}

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"no matrices in {DATA}")


async def run(comm, *argv, method=cg.ConjugateGradients):
    """This rank's exit status, and what all ranks printed and complained of."""
    options = cg.parse_arguments("test", list(map(str, argv)))
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = await cg.main(comm, options, method)
    printed = await comm.gather_object((output.getvalue(), errors.getvalue()))
    return status, *map("".join, zip(*await comm.bcast_object(printed), strict=True))


def figure(output, name):
    (value,) = re.findall(rf"^{re.escape(name)}: (\S+)$", output, re.MULTILINE)
    return float(value)


async def solve(comm, queue, matrix, method):
    """The iterations for A x = A·1, after checking x itself."""
    rows = sparse_rows.split(matrix, comm.size)[comm.rank]
    with await aa.Halo.from_ghosts(comm, rows.n, rows.ghost_ids) as halo:
        solver = method(comm, queue, halo, rows)
        iterations, residual = await solver.solve(rows.matrix.sum(axis=1))
    x = await comm.allgatherv(await queue.to_host(solver.x[: rows.n]))
    b = matrix.sum(axis=1)
    assert residual == pytest.approx(np.linalg.norm(b - matrix @ x) / np.linalg.norm(b), rel=1e-3)
    assert residual < 1.1e-8
    assert abs(x - 1).max() < 1e-5
    return iterations


@needs_data
@pytest.mark.parametrize("name", ITERATIONS)
@on_layouts(only=PROCESSES)
async def test_jacobi_takes_as_many_iterations_as_scipy(comm, queue, name):
    matrix = sparse_rows.read(DATA / f"{name}.mtx.gz")
    iterations = await solve(comm, queue, matrix, cg.ConjugateGradients)
    assert iterations == pytest.approx(ITERATIONS[name], rel=0.1)


@needs_data
@pytest.mark.parametrize("name", ITERATIONS)
@on_layouts(only=("2x1",), backends=("cpu",))
async def test_the_factorisation_takes_fewer_iterations_than_jacobi(comm, queue, name):
    matrix = sparse_rows.read(DATA / f"{name}.mtx.gz")
    assert await solve(comm, queue, matrix, IncompleteCholesky) < 0.8 * ITERATIONS[name]


@on_layouts(only=("2x1",))
async def test_the_factorisation_helps_on_every_backend(comm, queue):
    matrix = sparse_rows.poisson(12)
    jacobi = await solve(comm, queue, matrix, cg.ConjugateGradients)
    assert await solve(comm, queue, matrix, IncompleteCholesky) < jacobi


@on_layouts(only=("1x1", "1x4", "2x3"))
async def test_the_sweeps_of_all_ranks_make_one_factorisation(comm, queue):
    # Rows coupled in pairs leave no fill to drop. So M is A, even though each pair spans ranks.
    pairs = sparse.kron([[2.0, -1], [-1, 3]], sparse.diags_array(np.arange(1.0, 13)), format="csr")
    rows = sparse_rows.split(sparse.csr_array(pairs), comm.size)[comm.rank]
    halo = await aa.Halo.from_ghosts(comm, rows.n, rows.ghost_ids)
    solver = IncompleteCholesky(comm, queue, halo, rows)
    iterations, residual = await solver.solve(np.cos(np.arange(rows.n)))
    assert (iterations, residual) == (1, pytest.approx(0, abs=1e-14))


@pytest.fixture
def folder(tmp_path):
    """Small matrices, in every way that Matrix Market stores them."""
    header = "%%MatrixMarket matrix"
    line = np.array([[4, -1, 0], [-1, 4, -2], [0, -2, 5]])
    texts = {
        "one": f"{header} coordinate real general\n1 1 1\n1 1 2.5\n",
        "pattern": f"{header} coordinate pattern symmetric\n2 2 2\n1 1\n2 2\n",
        "duplicates": f"{header} coordinate real general\n2 2 3\n1 1 -1\n1 1 3\n2 2 1\n",
        "truncated": f"{header} coordinate real symmetric\n3 3 3\n1 1 2\n",
        "empty": f"{header} coordinate real general\n0 0 0\n",
        "prose": "not a matrix\n",
    }
    matrices = {
        "symmetric": line * 1.0,
        "integer": line,
        "huge": line * 1e200,
        "diagonal": np.diag([1.0, 2, 4, 8]),
        "oblong": line[:2],
        "skewed": np.triu(line),
        "complex": line + 1j,
        "nan": np.where(line == -1, np.nan, line),
        "negative": -line,
        "zero": 0 * line,
        "indefinite": [[1, 2], [2, 1]],  # whose A·1 is an eigenvector with a positive eigenvalue
        "laplacian": [[1, -1], [-1, 1]],
        "singular": [[0.1, 0.3, 0], [0.3, 0.9, 0], [0, 0, 1]],
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.mtx").write_text(text)
    for name, matrix in matrices.items():
        scipy.io.mmwrite(tmp_path / f"{name}.mtx", sparse.coo_array(matrix))
    scipy.io.mmwrite(tmp_path / "general.mtx", sparse.coo_array(line), symmetry="general")
    scipy.io.mmwrite(tmp_path / "dense.mtx", line)
    zipped = gzip.compress((tmp_path / "symmetric.mtx").read_bytes())
    (tmp_path / "zipped.mtx.gz").write_bytes(zipped)
    (tmp_path / "cut.mtx.gz").write_bytes(zipped[:-20])
    return tmp_path


def test_every_way_of_storing_a_matrix_reads_alike(folder):
    def scaled(name):
        matrix = sparse_rows.read(folder / name).toarray()
        return matrix / matrix[0, 0]

    for name in ("symmetric.mtx", "general.mtx", "integer.mtx", "dense.mtx", "zipped.mtx.gz"):
        assert (4 * scaled(name)).tolist() == [[4, -1, 0], [-1, 4, -2], [0, -2, 5]], name
    assert scaled("pattern.mtx").tolist() == [[1, 0], [0, 1]]
    assert scaled("duplicates.mtx").tolist() == [[1, 0], [0, 0.5]]


CLEAN = "%%MatrixMarket matrix coordinate real symmetric\n% d\n2 2 3\n1 1 40.5\n2 1 -1\n2 2 3\n"


def read_text(folder, text):
    (folder / "text.mtx").write_bytes(text.encode())
    return sparse_rows.read(folder / "text.mtx").toarray() * 64  # which `read` has scaled it by


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2 2 3\n1", "2 2 3 \n\n 1"),
        ("-1\n2 2 3\n", "-1\n2 2 3 "),
        ("-1\n2 2 3\n", "-1\n2 2 3 % last\n% the end"),
        ("40.5", "4.05D+01"),
        ("40.5", "+4.05E+01"),
        ("real", "integer"),
        ("2 1 -1", "1\t2\t-1"),
        ("%%", "\ufeff%%"),
        ("%%", "\n%%"),
        ("MatrixMarket matrix coordinate real", "matrixmarket MATRIX Coordinate Real"),
        ("\n", "\r"),
        ("\n", "\r\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, old, new):
    assert old in CLEAN
    assert read_text(tmp_path, CLEAN.replace(old, new)).tolist() == [[40.5, -1], [-1, 3]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2 2 3\n1", "2 2 4\n1 2 -1\n1", r"lists both \(2, 1\) and \(1, 2\)"),
        ("40.5", "40,5", "'40,5'"),
        ("40.5", "40.5 0", "'row column value'"),
        ("2 2 3\n1", "2 2 2\n1", "has 3 entries, and its header calls for 2"),
        ("2 1 -1", "2 0 -1", r"\(2, 0\) is outside"),
        ("2 2 3\n1", f"{10**12} {10**12} 3\n1", "cannot fill a diagonal"),
        (CLEAN, "%%MatrixMarket matrix array real general\n0 0\n", "no rows"),
        (CLEAN, f"%%MatrixMarket matrix array real general\n{10**9} {10**9}\n1", "truncated"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, old, new, cause):
    with pytest.raises(sparse_rows.Unsolvable, match=cause):
        read_text(tmp_path, CLEAN.replace(old, new))


def test_the_matrix_is_found_in_an_archive_from_suitesparse(folder):
    with tarfile.open(folder / "download.tar.gz", "w:gz") as archive:
        archive.add(folder / "oblong.mtx", "line/line_b.mtx")
        archive.add(folder / "symmetric.mtx", "line/line.mtx")
    archived, plain = (sparse_rows.read(folder / n) for n in ("download.tar.gz", "symmetric.mtx"))
    assert archived.toarray().tolist() == plain.toarray().tolist()


@on_layouts(only=("1x1", "3x1"))
async def test_small_systems_are_solved_exactly_between_two_checks(comm, queue, folder):
    for name, iterations in {"one.mtx": 1, "diagonal.mtx": 1, "huge.mtx": 3}.items():
        status, output, errors = await run(comm, folder / name)
        assert (status, errors, figure(output, "iterations")) == (0, "", iterations), name
        assert figure(output, "relative residual") < 1e-14
    _, output, _ = await run(comm, folder / "one.mtx", method=IncompleteCholesky)
    assert figure(output, "max abs(x - 1)") < 1e-14


@on_layouts(only=("1x1", "2x1"))
async def test_a_useless_file_ends_every_rank_with_one_line(comm, queue, folder):
    complaints = {
        "missing.mtx": "cannot read .*missing.mtx",
        ".": "cannot read",
        "prose.mtx": "starts with 'not a matrix', and a Matrix Market file",
        "truncated.mtx": "truncated",
        "cut.mtx.gz": "cannot read",
        "empty.mtx": "no rows",
        "oblong.mtx": "not square: it has 2 rows and 3 columns",
        "skewed.mtx": r"not symmetric: entry \(1, 2\) is -1.0, but entry \(2, 1\) is 0.0",
        "complex.mtx": "complex",
        "nan.mtx": "NaN",
    }
    for name in ("negative", "zero", "indefinite", "laplacian", "singular"):
        complaints[f"{name}.mtx"] = "not positive definite"
    for name, complaint in complaints.items():
        status, output, errors = await run(comm, folder / name)
        assert (status, output) == (1, ""), name
        assert re.fullmatch(f"error: .*{complaint}.*\n", errors)


@pytest.mark.mpi
def test_the_command_shows_progress_and_then_its_results(device):
    script = ROOT / "examples" / "cg.py"
    done = mpiexec(2, script, "--size", 8, env={"ASYNCACCEL_DEVICE": device.kind})
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(rf"\|r\| / \|b\| = .*\ndevice: {device.kind}", done.stdout)
    assert 10 < figure(done.stdout, "iterations") < 30
    assert figure(done.stdout, "relative residual") < 1e-8


@pytest.mark.mpi
def test_the_command_fails_with_a_status(tmp_path):
    script = ROOT / "examples" / "cg_incomplete_cholesky.py"
    done = mpiexec(2, script, tmp_path / "missing.mtx", env={"ASYNCACCEL_DEVICE": "cpu"})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: cannot read")
