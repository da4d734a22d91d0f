"""Ops on rows and on elements."""

from tileops.backend import programs_in

program = programs_in("tileops_portable.rows.programs")
