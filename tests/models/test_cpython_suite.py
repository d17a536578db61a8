"""CPython's own tests of the language, with every test method compiled."""

import unittest

import pytest

import minidynamo

MODULES = [
    "test_with",
    "test_exception_variations",
    "test_scope",
    "test_keywordonlyarg",
    "test_augassign",
    "test_contextlib",
]


def cases_of(suite):
    for each in suite:
        yield from cases_of(each) if isinstance(each, unittest.TestSuite) else [each]


def failures(module, wrap):
    cases = list(cases_of(unittest.defaultTestLoader.loadTestsFromModule(module)))
    result = unittest.TestResult()
    for case in cases:
        setattr(case, case._testMethodName, wrap(getattr(case, case._testMethodName)))
        case.run(result)
    return len(cases), {case.id(): text for case, text in result.failures + result.errors}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_passes_as_it_does_uncompiled(name):
    pytest.importorskip("test.support", reason="this Python was installed without its tests")
    module = pytest.importorskip(f"test.{name}")
    count, expected = failures(module, lambda method: method)
    _, found = failures(module, minidynamo.compile)
    assert found.keys() == expected.keys(), "\n".join(found.values())
    assert minidynamo.stats().frames >= count * 0.9 and minidynamo.stats().fallbacks == 0
