"""Who may reach which route, and from which web pages."""

import re
from unittest.mock import Mock

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from corral.api.app import create_app
from corral.api.core.access import Access, AccessTable, declared_access
from corral.api.middleware.origins import origin_pattern


def test_every_route_declares_its_access():
    app = create_app(Mock())
    table, found = AccessTable(app.routes), {access: set() for access in Access}
    for route in iter_route_contexts(app.routes):
        access = declared_access(route.endpoint)
        assert access, route.path
        found[access].add(route.path)
        for method in route.methods:
            assert table.of(method, re.sub("{.*?}", "1", route.path)) is access
    console = {"/", "/console", "/console/{path:path}"}
    assert found[Access.PUBLIC] == {"/health", "/v1/health", *console}
    changes = {"/models/load", "/models/unload", "/lora-adapters", "/reload", "/usage"}
    changes |= {"/api/pull", "/api/copy", "/api/delete", "/models/preview"}
    changes |= {"/status/batches", "/status/batches/{batch_id}/cancel"}
    assert (found[Access.ADMIN], found[Access.ADMIN_IF_SET]) == (changes, {"/slots/{id_slot}"})


def test_a_route_that_declares_nothing_is_for_the_admin():
    app = FastAPI()
    app.get("/new/{name}")(lambda name: name)
    table = AccessTable(app.routes)
    assert table.of("GET", "/new/a") is table.of("HEAD", "/new/a") is Access.ADMIN
    assert table.of("GET", "/absent") is Access.KEY


@pytest.mark.parametrize(
    ("allowed", "inside", "outside"),
    [
        ("chrome-extension://*", "chrome-extension://abcdef", "https://chrome-extension"),
        ("https://*.example.com", "https://a.b.example.com", "https://a.example.com.example"),
        ("http://localhost:*", "http://localhost:5173", "http://localhost.example:5173"),
        ("http://[::1]:*", "http://[::1]:3000", "http://1:3000"),
        ("https://Notes.example:443/", "https://notes.example", "https://notesxexample"),
        ("notes.example", "https://notes.example", "https://my-notes.example"),
    ],
)
def test_origins_match_as_browsers_write_them(allowed, inside, outside):
    pattern = origin_pattern(["app://other", allowed])
    assert re.fullmatch(pattern, inside)
    assert not re.fullmatch(pattern, outside)
