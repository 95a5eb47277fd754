"""How Python becomes compiled programs: staging of user code, and lowering by platform."""

from .deferred import Device, deferred
from .staging import Program, call_afresh, stage

__all__ = ["Device", "Program", "call_afresh", "deferred", "stage"]
