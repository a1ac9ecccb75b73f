"""The only door from an API dialect to a model. Nothing here or below knows of HTTP."""

from corral.service.context import RequestContext as RequestContext
from corral.service.decisions import DecisionRequest as DecisionRequest
from corral.service.generation import FinishCause as FinishCause
from corral.service.generation import Generation as Generation
from corral.service.generation import Update as Update
from corral.service.generation_request import GenerationRequest as GenerationRequest
from corral.service.models import ModelDescription as ModelDescription
from corral.service.runtime import Runtime as Runtime
from corral.service.service import Embeddings as Embeddings
from corral.service.service import Ranking as Ranking
from corral.service.service import Service as Service
