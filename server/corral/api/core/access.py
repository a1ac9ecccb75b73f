"""Who may use each route. One that does not say is for the admin alone."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeVar

from fastapi.routing import iter_route_contexts
from starlette.routing import BaseRoute

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class Access(Enum):
    """Each member decorates the endpoints that it applies to."""

    PUBLIC = auto()
    KEY = auto()
    UPLOAD = auto()
    """Any key may use the route, which is given its body in pieces as they arrive."""
    UPLOAD_AND_WAIT = auto()
    """This is `UPLOAD` for a route that is cancelled if its client leaves after the upload."""
    ADMIN = auto()
    """The route changes what the server does for other callers."""
    ADMIN_IF_SET = auto()
    """The route needs the admin key if one is set. If not, each key manages its own data."""

    def __call__(self, endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["access"] = self
        return endpoint


def declared_access(endpoint: object) -> Access | None:
    return getattr(endpoint, "access", None)


class AccessTable:
    """Finds a request's route ahead of the router, so that a refused body is never read."""

    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        contexts = list(iter_route_contexts(routes))
        self._rules = [
            (route.methods, route.path_regex, declared_access(route.endpoint) or Access.ADMIN)
            for route in contexts
        ]
        self._known = {
            (method, route.path): self._search(method, route.path)
            for route in contexts
            for method in route.methods or ()
            if route.path
        }

    def of(self, method: str, path: str) -> Access:
        return self._known.get((method, path)) or self._search(method, path)

    def _search(self, method: str, path: str) -> Access:
        for methods, pattern, access in self._rules:
            if (not methods or method in methods) and pattern.match(path):
                return access
        # The router gives a HEAD to the route for GET. Only a caller with a key is told of a 404.
        return self._search("GET", path) if method == "HEAD" else Access.KEY
