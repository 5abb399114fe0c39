"""`make mutations` is too slow for CI, so this keeps its table in step with the source and the tests."""

import pytest

from harness.mutations import MUTATIONS
from tests.paths import ROOT


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.feature)
def test_a_mutation_names_a_function_and_tests_that_exist(mutation):
    source = (ROOT / "src/fedids" / mutation.file).read_text()
    assert f"return {mutation.result}\n" in mutation.apply(source) + "\n"
    file, _, name = mutation.tests.partition("::")
    assert f"def {name or 'test_'}" in (ROOT / "tests" / file).read_text()
