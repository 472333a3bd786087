"""Property testing for kernels: hypothesis strategies, and assertions that name the line behind a wrong element."""

from workbench.testing.assertions import assert_close, assert_same_bits, assert_within_bound
from workbench.testing.call import Call, InOut
from workbench.testing.case_strategies import gemv_cases, powi_cases
from workbench.testing.cases import check_case
from workbench.testing.comparisons import assert_backends_agree, assert_matches
from workbench.testing.costs import assert_coalesced, assert_no_bank_conflicts
from workbench.testing.distances import ulp_distance
from workbench.testing.matmul_strategies import blueprints, matmul_cases, precisions
from workbench.testing.scaled_strategies import scaled_cases
from workbench.testing.speed import assert_not_slower
from workbench.testing.strategies import arrays, dtypes, extents, matmul_problems, schedules, strided, views
from workbench.testing.values import View

__all__ = [
    "Call",
    "InOut",
    "View",
    "arrays",
    "assert_backends_agree",
    "assert_close",
    "assert_coalesced",
    "assert_matches",
    "assert_no_bank_conflicts",
    "assert_not_slower",
    "assert_same_bits",
    "assert_within_bound",
    "blueprints",
    "check_case",
    "dtypes",
    "extents",
    "gemv_cases",
    "matmul_cases",
    "matmul_problems",
    "powi_cases",
    "precisions",
    "scaled_cases",
    "schedules",
    "strided",
    "ulp_distance",
    "views",
]
