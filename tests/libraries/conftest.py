import pytest
from support.libraries import PLACES, place_named


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    return place_named(request.param, monkeypatch)
