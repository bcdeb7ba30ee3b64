"""`tritonformer check` and the simulator's tests run the same calls, so those must reach everything."""

import ast
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import unnoticed_faults
from tritonformer.accuracy.workloads import CHECKED, Maker
from tritonformer.kernels import configs

KERNELS = Path(configs.__file__).parent
HOPPER_ONLY = ("ordered_steps", "tile_of_step", "dq_acc_index")  # the interpreter cannot run Gluon
ONLY_LARGER = re.compile(r"(half|float) (128|256)|half 512$|decode half 512|norm (32768|65536)")  # not worth tracing


def kernel_statements():
    """Each Triton function, with the lines of its statements, but for those that only the compiler takes."""

    def lines(node):
        for statement in node.body + (node.orelse if isinstance(node, ast.If) and not is_fork(node) else []):
            if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                yield range(statement.lineno, statement.end_lineno + 1)
            if isinstance(statement, (ast.If, ast.For)) and not is_fork(statement):
                yield from lines(statement)

    def is_fork(node):
        return isinstance(node, ast.If) and any(word in ast.unparse(node.test) for word in ("INTERPRETING", "dq_acc"))

    for path in set(KERNELS.rglob("*.py")) - set(KERNELS.rglob("hopper/*.py")):
        for function in ast.parse(path.read_text(encoding="utf-8")).body:
            decorators = getattr(function, "decorator_list", ())
            if any("triton.jit" in ast.unparse(each) for each in decorators) and function.name not in HOPPER_ONLY:
                yield (str(path), function.name), list(lines(function))


@pytest.mark.slow
@pytest.mark.interpreter
def test_they_reach_every_table_entry_and_statement_and_would_notice_a_fault():
    missed, keys, table_key, blind = dict(kernel_statements()), set(), configs.table_key, {}

    def trace(frame, event, argument):
        """Only while a function has statements left, since tracing is slow."""
        spans = missed.get((frame.f_code.co_filename, frame.f_code.co_name))
        if spans and event == "line":
            spans[:] = [span for span in spans if frame.f_lineno not in span]
        return trace if spans else None

    with patch.object(configs, "table_key", lambda *query: keys.add(table_key(*query)) or table_key(*query)):
        for name, workload in CHECKED.items():
            sys.settrace(None if ONLY_LARGER.search(name) else trace)
            try:
                results = workload(Maker()).run_with_standards()
            finally:
                sys.settrace(None)
            assert all(standard.judge(result).passed for result, standard in results.values()), name
            blind |= {name: faults} if (faults := unnoticed_faults(results)) else {}

    assert keys == set(configs.table_of("portable"))
    assert not {function: spans for function, spans in missed.items() if spans}
    assert set(blind) <= {"attention one key", "rms_norm 1"}, blind  # whose exact gradients are zero
