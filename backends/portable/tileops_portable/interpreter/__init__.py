"""Run a traced tile program on the CPU with NumPy, one block after another.

It finds mistakes in indexing, masking and arithmetic. Layouts and synchronisation do not exist
at this level, so it cannot find mistakes in those, and refuses what depends on them.
"""

from tileops_portable.authoring import Target


class InterpreterTarget(Target):
    compiler_class = "tileops_portable.interpreter.program:Interpreter"
    lowers = False

    def has_rules(self) -> bool:
        return True

    def has_fused_multiply_add(self) -> bool:
        return False


# A small GPU, so that test-sized calls reach the configurations that large calls get on a real one.
INTERPRETER = InterpreterTarget(processors=8, shared_bytes=99 << 10)
