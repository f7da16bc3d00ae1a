"""Reading a real, square matrix from a Matrix Market file, or from SuiteSparse's archive of one.

The entries go through `numpy.loadtxt`, which takes a whole number or raises. `scipy.io.mmread`
stops at the first character that it does not expect, and so reads 4.05D+01 as 4.05.
"""

import bz2
import gzip
import io
import tarfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import sparse

#: What an entry is multiplied by to give its mirror image.
MIRROR = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def read(path):
    """A `coo_array`. A `ValueError` says in one line what is wrong with the file."""
    with opened(Path(path)) as binary:
        text = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")
        filled = filter(None, map(str.strip, text))
        layout, field, symmetry = banner(next(filled, ""))
        lines = (line for line in filled if not line.startswith("%"))
        order, *count = sizes(next(lines, ""), 3 if layout == "coordinate" else 2)
        columns = [("row", int), ("column", int)] if layout == "coordinate" else []
        entries = table(lines, columns + ([] if field == "pattern" else [("value", float)]))

    values = np.ones(len(entries)) if field == "pattern" else entries["value"]
    if layout == "coordinate":
        check_count(len(entries), *count)
        i, j = entries["row"] - 1, entries["column"] - 1
    elif symmetry == "general":
        check_count(len(entries), order**2)
        j, i = np.divmod(np.arange(order**2), order)
    else:
        offset = int(symmetry == "skew-symmetric")
        check_count(len(entries), order * (order + 1) // 2 - offset * order)
        j, i = np.triu_indices(order, offset)
    if (outside := (np.minimum(i, j) < 0) | (np.maximum(i, j) >= order)).any():
        k = outside.argmax()
        raise ValueError(f"entry ({i[k] + 1}, {j[k] + 1}) is outside rows and columns 1 to {order}")
    if MIRROR[symmetry]:
        i, j, values = mirrored(i, j, values, symmetry)
    return sparse.coo_array((values, (i, j)), (order, order))


@contextmanager
def opened(path):
    if not path.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        suffix = path.suffix.lower()
        library = gzip if suffix == ".gz" else bz2 if suffix == ".bz2" else io
        with library.open(path, "rb") as file:
            yield file
        return
    with tarfile.open(path) as archive:
        files = {Path(each.name): each for each in archive if each.isfile()}
        # NAME/NAME.mtx is the matrix. Beside it there may be right-hand sides and coordinates.
        names = [name for name in files if name.suffix == ".mtx"]
        names = [name for name in names if name.stem == name.parent.name] or names
        if len(names) != 1:
            raise ValueError(f"the archive has {len(names)} .mtx files; unpack it, and pass one")
        yield archive.extractfile(files[names[0]])


def banner(line):
    match line.lower().lstrip("%").split():
        case ["matrixmarket", "matrix", _, "complex", *_]:
            raise ValueError("the matrix is complex, not real")
        case [
            "matrixmarket",
            "matrix",
            "coordinate" | "array" as layout,
            "real" | "double" | "integer" | "unsigned-integer" | "pattern" as field,
            symmetry,
            *_,
        ] if symmetry in MIRROR and (layout, field) != ("array", "pattern"):
            return layout, field, symmetry
    raise ValueError(
        f"it starts with {line[:60]!a}, and a Matrix Market file with a line of ASCII or UTF-8 "
        "such as '%%MatrixMarket matrix coordinate real symmetric'"
    )


def sizes(line, count):
    """The order, and for a file of coordinates the number of entries."""
    words = line.partition("%")[0].split()
    if len(words) != count or not all(word.isdecimal() for word in words):
        raise ValueError(f"its size line is {line[:60]!r}, which is not {count} whole numbers")
    height, width, *rest = map(int, words)
    if height != width:
        raise ValueError(f"the matrix is not square: it has {height} rows and {width} columns")
    if height == 0:
        raise ValueError("the matrix has no rows")
    return height, *rest


def table(lines, columns):
    as_in_c = (line.replace("D", "E").replace("d", "e") for line in lines)  # Fortran's exponents
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of no entries
            return np.loadtxt(as_in_c, columns, comments="%", ndmin=1)
    except ValueError as error:
        form = " ".join(name for name, _ in columns)
        raise ValueError(f"each entry must be '{form}': {str(error).split('; use')[0]}") from None


def check_count(found, promised):
    if found != promised:
        cause = "is truncated" if found < promised else "is too long"
        raise ValueError(f"it {cause}: it has {found} entries, and its header calls for {promised}")


def mirrored(i, j, values, symmetry):
    off = i != j
    below, above = np.rec.fromarrays([i, j])[i > j], np.rec.fromarrays([j, i])[i < j]
    if len(below) and len(above) and len(both := np.intersect1d(below, above)):
        row, column = (index + 1 for index in both[0])
        raise ValueError(
            f"it is marked {symmetry}, yet lists both ({row}, {column}) and ({column}, {row}); "
            "keep one triangle, or mark it general"
        )
    return np.r_[i, j[off]], np.r_[j, i[off]], np.r_[values, MIRROR[symmetry] * values[off]]
