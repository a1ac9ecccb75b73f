"""The bodies of embedding requests."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from corral.api.core.body import Body, Unsupported
from corral.api.core.requests.texts import Texts, as_list
from corral.config.sampling import INT32_MAX
from corral.errors import InvalidRequest
from corral.protocol.embedding_prompts import NO_PROMPT
from corral.service import Embeddings, ModelDescription, Service


class PromptedBody(Body):
    prompt_name: str | Literal[False] | None = Field(
        None, description="Which of the model's prompts goes before each text. false is none."
    )
    input_type: str | None = Field(
        None, description="What the texts are for, such as `query` or `document`."
    )
    task: str | None = Field(None, description="Jina's `input_type`.")

    async def prompt_for(self, model: ModelDescription) -> str | None:
        """The name of the prompt that was asked for. None is the model's default."""
        purpose = self.input_type or self.task
        if self.prompt_name is False:
            return NO_PROMPT
        if not (self.prompt_name or purpose):
            return None
        param = "prompt_name" if self.prompt_name else "input_type" if self.input_type else "task"
        if not (prompts := (await model.summary()).prompts):
            raise InvalidRequest(
                f"{param}: this model's file does not record its prompts, as only corral's imports "
                "do. Serve its safetensors repository or folder (after `corral rm`, if an earlier "
                f"release imported it), or leave {param} out and put the prompt before each text "
                "yourself.",
                param=param,
            )
        return self.prompt_name or prompts.name_for(str(purpose), param)


class EmbeddingBody(PromptedBody):
    unsupported: ClassVar[Unsupported] = {
        "truncate_prompt_tokens": (),
        "late_chunking": (False,),
        "return_multivector": (False,),
        "output_dtype": ("float",),
    }
    inert = frozenset({"user"})

    model: str | None = None
    input: Texts
    own_token_ids: bool = Field(
        False, description="Says that token ids in `input` are from this model's tokenizer."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    dimensions: int | None = Field(
        None,
        ge=1,
        le=INT32_MAX,
        validation_alias=AliasChoices("dimensions", "output_dimension"),
        description="Keeps this many leading values, then normalises.",
    )
    embd_normalize: int = Field(
        2, ge=-1, le=64, description="-1 is raw, 0 scales to int16's range, and p is the p-norm."
    )
    normalized: bool = Field(True, description="false is an `embd_normalize` of -1.")
    truncate: Literal[True, False, "END", "NONE"] = Field(
        False,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="true or `END` cuts an input that is too long, instead of refusing it.",
    )

    async def embed(self, service: Service) -> Embeddings:
        inputs = as_list(self.input)
        if not isinstance(inputs[0], str) and not self.own_token_ids:
            # Ids do not show which tokenizer made them, and OpenAI's clients use OpenAI's.
            raise InvalidRequest(
                "input holds token ids, which in OpenAI's API are those of OpenAI's tokenizer and "
                "are other words to this model. Send text: in LangChain, give OpenAIEmbeddings "
                "check_embedding_ctx_length=False. If the ids are this model's own, as /tokenize "
                'gives them, add "own_token_ids": true.',
                param="input",
                code="foreign_token_ids",
            )
        model = await service.models.choose(self.model, "embed")
        return await service.embed(
            model.name,
            inputs,
            dimensions=self.dimensions,
            normalize=self.embd_normalize if self.normalized else -1,
            truncate=self.truncate in (True, "END"),
            prompt_name=await self.prompt_for(model),
        )
