import pytest

import tileway
from tileway.integrations.takeover import calls


@pytest.fixture
def taken(monkeypatch):
    """The keywords of each call of `tileway.attention`."""
    keywords = []

    def attention(q, k, v, **rest):
        keywords.append(rest)
        return tileway.attention(q, k, v, **rest)

    monkeypatch.setattr(calls, "attention", attention)
    return keywords
