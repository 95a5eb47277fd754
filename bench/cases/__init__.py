"""The cases, one module a family."""

from bench.cases import descent, estimators, losses, pairwise, ridge, selection, transforms, uses

FAMILIES = (pairwise, ridge, descent, losses, selection, uses, transforms, estimators)
CASES = [case for family in FAMILIES for case in family.CASES]
