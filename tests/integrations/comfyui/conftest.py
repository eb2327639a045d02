import pytest

import tileway


@pytest.fixture
def taken(monkeypatch):
    """The keywords of each call of `tileway.attention`."""
    keywords = []

    def attention(q, k, v, **rest):
        keywords.append(rest)
        return tileway.attention(q, k, v, **rest)

    monkeypatch.setattr("tileway.integrations.takeover.calls.attention", attention)
    return keywords
