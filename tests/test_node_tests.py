"""A fixed sample of ONNX's node tests. `make node-tests` runs them all."""

import zlib

from benchmarks import node_tests

ONE_IN = 72


def test_the_sample_gives_no_wrong_value_and_nearly_all_of_it_is_native():
    cases = [c for c in node_tests.load_cases() if zlib.crc32(c.name.encode()) % ONE_IN == 0]
    outcomes = [node_tests.run_case(case) for case in cases]
    assert not [outcome for outcome in outcomes if outcome.kind in node_tests.FAULTS]
    others = [outcome for outcome in outcomes if outcome.kind != "native"]
    assert len(others) <= len(cases) // 10, others
