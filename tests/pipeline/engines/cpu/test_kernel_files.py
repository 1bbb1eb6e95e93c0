import pytest

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant, c_enum
from tests.kernel_harness import build


def test_python_reads_what_clang_reads():
    steps = c_enum("integer_band.h", "kiln_integer_steps", "_STEPS")
    read = {f"KILN_{member.name}_STEPS": member for member in steps}
    read["KILN_ALIGNMENT"] = c_constant("kiln.h", "KILN_ALIGNMENT")
    read["KILN_OK"] = c_constant("kiln.h", "KILN_OK")
    headers = '#include "integer_band.h"\n'
    library = build(source=f"{headers}int at(int n) {{ return (int[]){{{', '.join(read)}}}[n]; }}")
    assert [library.at(n) for n in range(len(read))] == [*read.values()]


def test_an_expression_is_not_taken_for_its_first_number():
    with pytest.raises(ValueError, match="not enough values"):
        c_constant("sort.c", "KEYS_PER_SHARE")
