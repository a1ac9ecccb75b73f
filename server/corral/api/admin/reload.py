"""`/reload`: reading the config file again."""

from fastapi import APIRouter

from corral.api.core import Access, TheService
from corral.errors import ConfigError, InvalidRequest
from corral.service.reloading import Reloaded

router = APIRouter(tags=["Models"])


@router.post("/reload")
@Access.ADMIN
async def reload(service: TheService) -> Reloaded:
    """Put the config file's keys, models and defaults into force. A faulty one changes nothing."""
    try:
        return await service.reload()
    except ConfigError as error:
        raise InvalidRequest(error.message, code=error.code) from error
