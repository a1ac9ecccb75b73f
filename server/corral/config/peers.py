"""What corral has in place of llama-server's flags and Ollama's parameters.

A flag that is a setting of the same name, such as `--top-k`, needs no row here.
"""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from corral.config.spelling import meant

_SETTINGS = {
    "ctx_size": "-c --num-ctx --n-ctx --context-length --max-model-len --kv-unified-per-slot",
    "parallel": "-np",
    "n_gpu_layers": "-ngl --gpu-layers --num-gpu",
    "devices": "-dev --device",
    "n_cpu_moe": "-ncmoe",
    "split_mode": "-sm",
    "tensor_split": "-ts",
    "main_gpu": "-mg",
    "override_tensor": "-ot",
    "n_threads": "-t --threads --num-thread",
    "cpu_mask": "-C -Cr --cpu-range",
    "n_batch": "-b --batch-size --num-batch",
    "n_ubatch": "-ub --ubatch-size",
    "flash_attn_type": "-fa --flash-attn",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "cache_ram": "-cram",
    "use_mmap": "--mmap",
    "use_mlock": "--mlock",
    "no_extra_bufts": "-nr --no-repack",
    "temperature": "--temp",
    "seed": "-s",
    "top_n_sigma": "--top-nsigma",
    "typical_p": "--typical",
    "repeat_penalty": "--repetition-penalty",
    "dry_sequence_breakers": "--dry-sequence-breaker",
    "mirostat_eta": "--mirostat-lr",
    "mirostat_tau": "--mirostat-ent",
    "samplers": "--sampler-seq --sampling-seq",
    "logit_bias": "-l",
    "max_tokens": "-n --predict --n-predict --num-predict",
    "stop": "-r --reverse-prompt",
    "enable_thinking": "-rea --reasoning",
    "ctx_shift": "--context-shift",
    "n_keep": "--keep --num-keep",
    "chat_template": "--chat-template-file --template",
    "mmproj": "-mm",
    "pooling_type": "--pooling",
    "model_draft": "-md --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
    "max_loaded": "--models-max",
    "keep_alive": "--sleep-idle-seconds",
    "cors_origin": "--cors-origins",
}
"""Each setting, and the flags that mean the same."""

_FIXED_VALUES = {
    ("use_mmap", "false"): "--no-mmap",
    ("mmproj", "false"): "--no-mmproj --no-mmproj-auto",
    ("n_cpu_moe", "999"): "-cmoe --cpu-moe",
    ("log_level", "debug"): "-v --verbose --log-verbose -lv --verbosity --log-verbosity",
    ("log_level", "error"): "--log-disable",
    ("log_format", "json"): "--log-jsonl",
}
"""The flags that stand for one value of a setting."""

_ADVICE = {
    "Name the model with `corral serve NAME=FILE` or `NAME=ORG/REPO:QUANT`, or with `source`.": (
        "-m --model -hf -hfr --hf-repo -hff --hf-file -mu --model-url -dr --docker-repo"
    ),
    "Put the name before the model: corral serve NAME=SOURCE.": "-a --alias --served-model-name",
    "Set the variable HF_TOKEN.": "-hft --hf-token",
    "Set the variable HF_HUB_OFFLINE=1.": "--offline",
    "Set use_mmap and use_mlock for the model.": "-lm --load-mode",
    'Set lora_list = [{source = "FILE", scale = 1.0}] for the model.': "--lora --lora-*",
    "Set mmproj for the model, to a file on this machine.": "-mmu --mmproj-url",
    "Set override_tensor for the model.": "-ncffn --n-cpu-ffn",
    "Set replicas for the model, which runs a worker on each node.": "--numa",
    "Use --cache-disk SIZE. The files go in corral's home folder.": "--slot-save-path",
    "Put the keys in the config file, or in CORRAL_API_KEY.": "--api-key-file",
    "Use `corral pull` on each model, or give each a table in --config FILE.": (
        "--models-dir --models-preset"
    ),
    "Run `corral devices`.": "--list-devices",
    "Run `corral list`.": "-cl --cache-list",
    "Run `corral --version`.": "--version",
    "Use --help.": "-h --usage",
    "The log goes to standard error, which you can redirect.": "--log-file",
    "Use a reverse proxy.": "--ssl-* --api-prefix --path",
    "Send it as a field of each request.": (
        "--grammar --grammar-file -j -jf --json-schema* --reasoning-budget* --reasoning-format "
        "--embd-normalize"
    ),
    "Not needed: it is always on.": (
        "--jinja --metrics --slots -kvu --kv-unified -cb --cont-batching --cache-prompt --ui "
        "--webui --perf --prefill-assistant --models-autoload -kvo --kv-offload --repack "
        "--mmproj-auto --cache-idle-slots"
    ),
    "Not needed: it is the default.": "--no-context-shift",
    "Not needed: the model's file tells what it can do.": "--embedding --embeddings --rerank*",
    "Not needed: corral fits the model to the memory by itself.": (
        "-fit -fitt -fitc --fit --fit-* --models-memory-margin"
    ),
    "Not needed: the prompt cache finds every shared prefix by itself.": (
        "--cache-reuse -sps --slot-prompt-similarity -ctxcp --ctx-checkpoints --swa-checkpoints "
        "-cms --checkpoint-min-step"
    ),
    "Not needed: corral tunes its drafts as it runs. model_draft names a draft model.": (
        "--spec-* --draft --draft-* --*-draft -ngld -devd -ctkd -ctvd -td -tbd -otd -cmoed -ncmoed "
        "-lcs -lcd --lookup-cache-*"
    ),
    "Not needed: n_threads and cpu_mask hold for prompts too.": "-tb -Cb -Crb --*-batch",
}
"""What to do in place of the flags that are no setting. A `*` stands for any text."""


def setting_for(flag: str, settings: Collection[str]) -> tuple[str, str | None] | None:
    """The one of `settings` that does the flag's job, and its value if the flag implies one."""
    for (setting, value), flags in _FIXED_VALUES.items():
        if flag in flags.split() and setting in settings:
            return setting, value
    name = _row_of(flag, _SETTINGS) or flag.removeprefix("--").replace("-", "_")
    if name in settings:
        return name, None
    is_typo = flag.startswith("--") and not advice_for(flag)
    return (found, None) if is_typo and (found := meant(name, settings)) else None


def advice_for(flag: str) -> str | None:
    return _row_of(flag, _ADVICE)


def hint_for_key(key: str, settings: Collection[str]) -> str | None:
    """What to do about a key of the config file that is none of `settings`."""
    if likely := meant(key, settings):
        return f"Did you mean {likely}?"
    name = key.lower().replace("_", "-")
    flags = (f"-{name}", f"--{name}")
    if found := next(filter(None, (setting_for(flag, settings) for flag in flags)), None):
        setting, value = found
        return f"Did you mean {setting}?" if value is None else f"Set {setting} to {value}."
    return next(filter(None, map(advice_for, flags)), None)


def _row_of(flag: str, table: Mapping[str, str]) -> str | None:
    for row, patterns in table.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
            return row
    return None
