import pytest

from memsave_fx import MemsaveError
from memsave_fx.ir.budget import Budget


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((v, 6 * 10**9) for v in (6_000_000_000, 6e9, "6e9", "6 gb", "6G", "6_000_000_000 bytes")),
        *((v, 6 * 2**30) for v in ("6GiB", " 6 gib ", "6Gi", "6144MiB")),
        ("500M", 5 * 10**8),
        ("1.5KiB", 1536),
        (1, 1),
        *((v, 250) for v in ("25%", "25 %", 0.25, "0.25", ".25")),
        (1.0, 1000),
        ("min", None),
    ],
)
def test_spellings(value, expected):
    budget = Budget.parse(value)
    assert budget.in_bytes(eager_peak=1000) == expected
    assert Budget.parse(budget.spelled()) == budget


@pytest.mark.parametrize(
    "value",
    [
        -1,
        -0.5,
        "-2GB",
        "-5%",
        float("nan"),
        float("inf"),
        "",
        "lots",
        "6 XB",
        "1,5G",
        "_",
        True,
        [1],
    ],
)
def test_bad_budget_lists_the_spellings(value):
    with pytest.raises(MemsaveError, match=r"budget.*6GiB"):
        Budget.parse(value)


@pytest.mark.parametrize(
    "value", [10**400, 10**5000, "1e308GB", "1e308%", "9" * 5000], ids=range(5)
)
def test_budget_too_large_for_a_float_is_refused(value):
    with pytest.raises(MemsaveError, match=r"too large.*Leave it out"):
        Budget.parse(value)
