"""The fields by which a request of any dialect chooses one of an embedder's own prompts."""

from typing import Literal

from pydantic import Field

from corral.api.core.replies import Body
from corral.errors import InvalidRequest
from corral.modelinfo.embedding_prompts import NO_PROMPT
from corral.pool.model import ServedModel


class PromptedBody(Body):
    prompt_name: str | Literal[False] | None = Field(
        None, description="Which of the model's prompts goes before each text. false is none."
    )
    input_type: str | None = Field(
        None, description="What the texts are for, such as `query` or `document`."
    )
    task: str | None = Field(None, description="Jina's `input_type`.")

    async def prompt_for(self, model: ServedModel) -> str | None:
        """The name of the prompt that was asked for. None is the model's default."""
        param = "input_type" if self.input_type else "task"
        purpose = self.input_type or self.task
        if self.prompt_name is False:
            return NO_PROMPT
        if not (self.prompt_name or purpose):
            return None
        if not (prompts := (await model.instance.summary()).prompts):
            raise _prompts_unknown("prompt_name" if self.prompt_name else param)
        return self.prompt_name or prompts.name_for(str(purpose), param)


def _prompts_unknown(param: str) -> InvalidRequest:
    return InvalidRequest(
        f"{param}: this model's file does not record its prompts, as only corral's imports do. "
        "Serve its safetensors repository or folder (after `corral rm`, if an earlier release "
        f"imported it), or leave {param} out and put the prompt before each text yourself.",
        param=param,
    )
