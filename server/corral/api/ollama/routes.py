"""Everything under `/api/`."""

from fastapi import APIRouter

from corral.api.ollama import embedding, generation, models

router = APIRouter(prefix="/api", tags=["Ollama"])
router.include_router(generation.router)
router.include_router(embedding.router)
router.include_router(models.router)
