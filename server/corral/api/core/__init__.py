"""What the dialects share. The names that nearly every route needs are gathered here."""

from corral.api.core.access import Access as Access
from corral.api.core.body import Body as Body
from corral.api.core.body import Unsupported as Unsupported
from corral.api.core.replies import MAY_STREAM as MAY_STREAM
from corral.api.core.replies import Json as Json
from corral.api.core.replies import respond as respond
from corral.api.core.routing import JsonRoute as JsonRoute
from corral.api.core.routing import TheService as TheService
