"""Scheduling, fusion in row tiles, arena planning, and an independent check of the plan."""

from qonnx_tools.memory.arena import Arena, Needs, plan_arena
from qonnx_tools.memory.check import OverlapError, check_plan

__all__ = ["Arena", "Needs", "OverlapError", "check_plan", "plan_arena"]
