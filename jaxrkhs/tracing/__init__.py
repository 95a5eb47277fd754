"""How Python becomes compiled programs: staging of user code, platforms, and meshes of devices."""

from .deferred import Device, deferred
from .meshes import compiled
from .staging import Program, call_afresh, stage

__all__ = ["Device", "Program", "call_afresh", "compiled", "deferred", "stage"]
