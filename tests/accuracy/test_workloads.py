"""`tritonformer check` and the simulator's tests run the same calls, so those must reach everything."""

import ast
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import unnoticed_faults
from tritonformer.accuracy.workloads import CHECKED, Maker
from tritonformer.kernels import configs

KERNELS = Path(configs.__file__).parent
HOPPER_ONLY = ("ordered_steps", "tile_of_step")  # the interpreter cannot run Gluon


def kernel_statements():
    """The first line of each statement in a Triton function, but for those that only the compiler takes."""

    def lines(node):
        for statement in node.body + (node.orelse if isinstance(node, ast.If) and not is_fork(node) else []):
            if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                yield range(statement.lineno, statement.end_lineno + 1)
            if isinstance(statement, (ast.If, ast.For)) and not is_fork(statement):
                yield from lines(statement)

    def is_fork(node):
        return isinstance(node, ast.If) and "INTERPRETING" in ast.unparse(node.test)

    for path in set(KERNELS.rglob("*.py")) - set(KERNELS.rglob("hopper/*.py")):
        for function in ast.parse(path.read_text(encoding="utf-8")).body:
            decorators = getattr(function, "decorator_list", ())
            if any("triton.jit" in ast.unparse(each) for each in decorators) and function.name not in HOPPER_ONLY:
                yield from ((str(path), span) for span in lines(function))


@pytest.mark.slow
@pytest.mark.interpreter
def test_they_reach_every_table_entry_and_statement_and_would_notice_a_fault():
    reached, keys, table_key, blind = set(), set(), configs.table_key, {}

    folder = str(KERNELS)

    def note_line(frame, event, argument):
        reached.add((frame.f_code.co_filename, frame.f_lineno))
        return note_line

    def trace(frame, event, argument):
        return note_line if frame.f_code.co_filename.startswith(folder) else None

    with patch.object(configs, "table_key", lambda *query: keys.add(table_key(*query)) or table_key(*query)):
        for name, workload in CHECKED.items():
            sys.settrace(trace)
            try:
                results = workload(Maker()).run_with_standards()
            finally:
                sys.settrace(None)
            assert all(standard.judge(result).passed for result, standard in results.values()), name
            blind |= {name: faults} if (faults := unnoticed_faults(results)) else {}

    assert keys == set(configs.table_of("portable"))
    missed = [(file, span[0]) for file, span in kernel_statements() if not any((file, n) in reached for n in span)]
    assert not missed
    assert set(blind) <= {"attention one key", "rms_norm 1"}, blind  # whose exact gradients are zero
