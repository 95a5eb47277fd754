"""The cases, one module a family."""

from bench.cases import descent, estimators, losses, pairwise, ridge, selection, uses, wide

FAMILIES = (pairwise, ridge, descent, losses, selection, uses, estimators, wide)
CASES = [case for family in FAMILIES for case in family.CASES]
