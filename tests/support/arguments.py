"""Tables of bad arguments."""

import pytest

import tileway


def assert_refused(sample, changes, error, message):
    arguments = sample.inputs | sample.options | {name: x() if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        sample.function(**arguments)
    with pytest.raises(error, match=message):
        tileway.explain(sample.function, **arguments)


def cases(*rows):
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=[row[2] for row in rows])
