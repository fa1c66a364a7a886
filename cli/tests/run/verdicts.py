"""Runs the tests of rdma-core in this script's folder, and writes a line for each to `verdicts`."""

import os
import sys
import unittest

from args_parser import parser

sys.path.insert(0, os.getcwd())
parser.parse_args()
import tests


def flatten(suite):
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


with open("verdicts", "w", buffering=1) as verdicts:
    for case in flatten(unittest.defaultTestLoader.loadTestsFromModule(tests)):
        result = unittest.TestResult()
        case.run(result)
        verdict = "fails" if not result.wasSuccessful() else "skips" if result.skipped else "passes"
        print(verdict, case.id().removeprefix("tests."), file=verdicts)
        for _, why in result.errors + result.failures + result.skipped:
            print(verdict, case.id(), why.strip().splitlines()[-1], flush=True)
