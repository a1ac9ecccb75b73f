"""Wording llguidance's findings for the client, in the front and in a worker alike."""

from corral.errors import InvalidRequest


def one_line(problem: str) -> str:
    return " ".join(problem.replace("<non-verbose>", "").split())[:500]


def unenforceable(param: str, problem: str) -> InvalidRequest:
    message = f"{param} cannot be enforced: {one_line(problem)}"
    return InvalidRequest(message, param=param, code="invalid_format")
