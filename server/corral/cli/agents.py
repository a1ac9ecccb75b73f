"""How each coding agent is pointed at a server, by arguments and variables alone.

The API key goes only in variables, since other users of a machine can read a process's arguments.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from corral.errors import ConfigError

_KEY_VARIABLE = "CORRAL_AGENT_KEY"
_TIMEOUT_MS = 3_600_000
"""A CPU needs many minutes for an agent's first prompt."""
_MOST_REPLY_TOKENS = 32_000


class Target(NamedTuple):
    """The server and the model that an agent is to use."""

    url: str
    key: str
    model: str
    ctx_size: int
    sees_images: bool

    @property
    def reply_tokens(self) -> int:
        """An agent keeps this much of the context free for each reply."""
        return min(self.ctx_size // 4, _MOST_REPLY_TOKENS)


class Launch(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class Agent(NamedTuple):
    prepare: Callable[[Target, Mapping[str, str]], Launch]
    """It is given the variables that the agent would otherwise inherit."""
    package: str
    """Its name on npm."""
    least_ctx_size: int
    """The context that holds its own instructions and tools, and leaves room for some work."""


def _codex(target: Target, _: Mapping[str, str]) -> Launch:
    provider = {
        "name": "corral",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": _KEY_VARIABLE,
        "stream_idle_timeout_ms": _TIMEOUT_MS,
    }
    overrides = {
        "model": target.model,
        "model_provider": "corral",
        "model_context_window": target.ctx_size,
        "model_auto_compact_token_limit": target.ctx_size - target.reply_tokens,
        "web_search": "disabled",  # It is a tool that only OpenAI's servers run.
        **{f"model_providers.corral.{name}": value for name, value in provider.items()},
    }
    # Codex reads each value as TOML, which writes these strings and numbers as JSON does.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in overrides.items())
    return Launch([each for pair in pairs for each in ("-c", pair)], {_KEY_VARIABLE: target.key})


def _claude(target: Target, _: Mapping[str, str]) -> Launch:
    tiers = ("OPUS", "SONNET", "HAIKU")
    clouds = ("BEDROCK", "VERTEX", "FOUNDRY")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_API_KEY": "",  # The user's key for Anthropic must not go to this server.
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in tiers},
        "ANTHROPIC_SMALL_FAST_MODEL": target.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in clouds},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.ctx_size),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
    }
    # Variables in the user's settings.json override inherited ones, and --settings overrides both.
    arguments = ["--settings", json.dumps({"env": variables}), "--model", target.model]
    return Launch(arguments, variables | {"ANTHROPIC_AUTH_TOKEN": target.key})


def _opencode(target: Target, inherited: Mapping[str, str]) -> Launch:
    model = {
        "limit": {"context": target.ctx_size, "output": target.reply_tokens},
        "modalities": {"input": ["text", *["image"] * target.sees_images], "output": ["text"]},
    }
    provider = {
        "name": "corral",
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{target.url}/v1",
            "apiKey": f"{{env:{_KEY_VARIABLE}}}",
            "timeout": False,
        },
        "models": {target.model: model},
    }
    # The small model writes titles, and would otherwise be some other provider's.
    names = dict.fromkeys(("model", "small_model"), f"corral/{target.model}")
    try:
        own = json.loads(inherited.get("OPENCODE_CONFIG_CONTENT") or "{}")
        config = own | names | {"provider": own.get("provider", {}) | {"corral": provider}}
    except (ValueError, TypeError):
        raise ConfigError("OPENCODE_CONFIG_CONTENT is not a plain JSON object.") from None
    return Launch([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), _KEY_VARIABLE: target.key})


AGENTS = {
    "codex": Agent(_codex, "@openai/codex", 16_384),
    "claude": Agent(_claude, "@anthropic-ai/claude-code", 32_768),
    "opencode": Agent(_opencode, "opencode-ai", 16_384),
}
"""The agents, by the names of their programs."""
