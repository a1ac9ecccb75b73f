"""Telling who sent a request."""

from starlette.datastructures import Headers

from corral.errors import Unauthorized
from corral.service import RequestContext
from corral.service.keys import Keys, caller_of


def identify(keys: Keys, headers: Headers, context: RequestContext) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    sent = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    for caller in (*(caller_of(each.encode("latin-1")) for each in sent if each), ""):
        if key := keys.find(caller):
            context.caller, context.admin = caller, key.admin
            if caller:
                context.log_fields["key"] = key.name
            return
    raise Unauthorized(
        "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
        code="invalid_api_key",
    )
