"""The order in which the commands list the operations."""

from itertools import groupby

import tileway.ops  # noqa: F401 (it registers them)
from tileway.routing import operations


def test_the_families_come_one_after_another_in_a_fixed_order():
    homes = (operation.cases.split(".")[-2] for operation in operations().values())
    families = [family for family, _ in groupby(homes)]
    assert families == ["decode", "draft", "qat", "attention", "vsa", "vdn_branch", "vdn_stages", "vdn_window"]
