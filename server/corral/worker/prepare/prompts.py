"""From each kind of prompt to its tokens."""

import io
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain

from corral.engine.cache.radix import Tokens, common_length
from corral.engine.generate.prompt import Prompt, Window
from corral.engine.generate.text import TextStream
from corral.engine.sequence import Span
from corral.errors import InvalidRequest
from corral.protocol import Facts, Generate, Infill, Rendered, Text
from corral.text.markers import MEDIA_PLACE
from corral.worker.intake import stop_if_cancelled
from corral.worker.prepare.media import Cells, MediaReader
from corral.worker.prepare.tokenizer import Tokenizer, check_token_count

_SHORTEST_CHECKPOINT = 32
_LONGEST_MEAN_TOKEN = 64
"""The most characters that a prompt's tokens are taken to average. Real text has about four."""


@dataclass
class PromptReader:
    tokenizer: Tokenizer
    facts: Facts
    media: MediaReader | None

    def read_all(self, job: Generate) -> list[Prompt]:
        prompts, tokens = [], 0
        for source in job.prompts:
            stop_if_cancelled()
            prompts.append(prompt := self._read(job, source))
            check_token_count(tokens := tokens + len(prompt.tokens))
        return prompts

    def tokens(self, source: Rendered, caller: str) -> list[int]:
        """A request for tokens names no cache scope, so its media are neither found nor kept."""
        return self._rendered(source.text, self._media_of(source, caller, None)).tokens.tolist()

    def _read(self, job: Generate, source: Rendered | Infill | Text) -> Prompt:
        param = "messages" if isinstance(source, Rendered) else "prompt"
        if isinstance(source, Rendered | str) and not job.sliding:
            # There is no need to tokenize megabytes to see that they cannot fit.
            text = source if isinstance(source, str) else source.text
            self._check_length(len(text) // _LONGEST_MEAN_TOKEN, param)
        media = self._media_of(source, job.caller, job.cache_scope)
        prompt, vocab = self._tokenized(source, media), self.tokenizer.vocab
        if not prompt.tokens:  # The model writes from the start of a new document, as OpenAI's do.
            prompt.tokens.extend([t for t in (vocab.bos, vocab.eos) if t is not None][:1])
        if not prompt.tokens or prompt.tokens[-1] < 0:
            raise InvalidRequest("The prompt must end in text.", param=param)
        if not job.sliding:
            self._check_length(len(prompt.tokens), param)
        scored = job.echo and job.logprobs is not None
        if job.echo and not scored:
            prompt.unscored_echo = (
                source if isinstance(source, str) else self._detokenized(prompt)[0]
            )
        if job.sliding:
            self._slide(job, prompt, scored=scored)
        if scored:
            self._score(prompt, source)
        if job.cache_scope is not None:
            prompt.boundaries = self._boundaries(prompt, source, media)
            if job.sampling.repeatable and not self.facts.batch_invariant:
                # A repeat of the request will compute the last token in a call of its own. This
                # one does so too, because the size of a call changes how the logits are rounded.
                prompt.boundaries |= {len(prompt.tokens) - 1}
        return prompt

    def _media_of(self, source: object, caller: str, scope: str | None) -> Callable[[int], Cells]:
        """A function from a medium's index to its cells, which reads each medium only once."""

        @cache
        def cells(index: int) -> Cells:
            assert self.media is not None
            assert isinstance(source, Rendered)
            return self.media.cells(source.media[index], caller, scope, first=not index)

        return cells

    def _rendered(self, text: str, media: Callable[[int], Cells]) -> Prompt:
        """The tokens of a rendered text, with its media in their places."""
        text, *rest = MEDIA_PLACE.split(text)
        prompt = Prompt(array("i", self.tokenizer.open(self.tokenizer.encode_rendered(text))))
        for index, text in zip(rest[::2], rest[1::2], strict=True):
            # No more media are read for a prompt that is already too long.
            self._check_length(len(prompt.tokens), "messages")
            cells, at = media(int(index)), len(prompt.tokens)
            prompt.spans += [Span(s.start + at, s.end + at, *s[2:]) for s in cells.spans]
            prompt.tokens += cells.tokens + array("i", self.tokenizer.encode_rendered(text))
        return prompt

    def _tokenized(self, source: Rendered | Infill | Text, media: Callable[[int], Cells]) -> Prompt:
        tokenizer = self.tokenizer
        match source:
            case Rendered():
                return self._rendered(source.text, media)
            case Infill():
                tokens = tokenizer.open(self._infill(source))
            case str():
                tokens = tokenizer.open(tokenizer.encode(source, parse_special=True))
            case _:
                tokens = tokenizer.checked(source, "prompt")
        return Prompt(array("i", tokens))

    def _check_length(self, length: int, param: str) -> None:
        if length >= self.facts.ctx_size:
            size = self.facts.ctx_size
            raise InvalidRequest(
                # Agents shorten their history when they find Anthropic's or OpenAI's wording.
                f"The prompt is too long: {length} tokens > {size - 1} maximum. This "
                f"model's maximum context length is {size} tokens, the reply included.",
                param=param,
                code="context_length_exceeded",
            )

    def _boundaries(
        self, prompt: Prompt, source: object, media: Callable[[int], Cells]
    ) -> frozenset[int]:
        """The lengths at which the state is worth keeping, since later prompts may branch there."""
        if self.facts.rewinds:  # Memory can resume anywhere, so this length is only for the disk.
            return frozenset([len(prompt.tokens)])
        lengths = [len(prompt.tokens) - 1]
        if isinstance(source, Rendered) and source.boundaries and not prompt.dropped:
            starts = (self._rendered(source.text[:end], media) for end in source.boundaries)
            lengths = [common_length(start.tokens, prompt.tokens[:-1]) for start in starts]
        # Later prompts may ask other questions about the same picture or sound.
        lengths += [span.end for span in prompt.spans[-1:]]
        return frozenset(length for length in lengths if length >= _SHORTEST_CHECKPOINT)

    def _slide(self, job: Generate, prompt: Prompt, *, scored: bool) -> None:
        """Settle the sizes of the window, and drop from the prompt what it cannot hold."""
        assert job.sliding is not None
        asked = job.sliding
        param = "kv_window" if asked.window else "ctx_shift"
        if prompt.spans or scored:
            raise InvalidRequest(f"{param} does not go with media or a scored prompt.", param=param)
        size = min(asked.window or self.facts.ctx_size, self.facts.ctx_size)
        keep = len(prompt.tokens) if asked.keep < 0 else asked.keep
        if not asked.window and asked.keep >= 0:
            keep += len(self.tokenizer.opening)
        if keep > size - 4:
            raise InvalidRequest(
                f"Keeping {keep} tokens leaves no room to slide in {size}.",
                param="kv_sink" if asked.window else "n_keep",
            )
        # Tokens are dropped in blocks, because each slide touches the whole memory, and because
        # prompts that are cut at the same place can still share a prefix.
        block = (size - keep) // (4 if asked.window else 2)
        block = min(asked.discard or block, size - keep - 1)
        prompt.window = Window(size, keep, block)
        excess = len(prompt.tokens) - size + 1
        if excess > 0:
            prompt.dropped = -(-excess // block) * block
            del prompt.tokens[keep : keep + prompt.dropped]

    def _infill(self, source: Infill) -> list[int]:
        vocab, count = self.tokenizer.vocab, 0

        def marked(marker: int | None, text: str) -> list[int]:
            nonlocal count
            tokens = self.tokenizer.encode_exactly(text.encode())
            check_token_count(count := count + len(tokens))
            return tokens if marker is None else [marker, *tokens]

        files = [marked(vocab.fim_file, f"{name}\n{text}\n") for name, text in source.files]
        if files:
            # Models were trained on a project's name, then named files, the unfinished one last.
            files = [
                marked(vocab.fim_project, "project\n"),
                *files,
                marked(vocab.fim_file, "file\n"),
            ]
        return [
            *chain.from_iterable(files),
            *marked(vocab.fim_prefix, source.prefix),
            *marked(vocab.fim_suffix, source.suffix),
            *marked(vocab.fim_middle, ""),
        ]

    def _detokenized(self, prompt: Prompt) -> tuple[str, Tokens]:
        """The text of a prompt's tokens, and where each starts in it."""
        self.tokenizer.check_spelling(prompt.tokens, "prompt")
        stream, text, starts = TextStream(), io.StringIO(), array("i")
        for token in prompt.tokens:
            starts.append(stream.length)
            text.write(stream.push(self.tokenizer.vocab.piece(token)))
        return text.getvalue(), starts

    def _score(self, prompt: Prompt, source: object) -> None:
        decoded, starts = self._detokenized(prompt)
        prompt.echo = text = source if isinstance(source, str) else decoded
        # Tokenizing may have put a start token or a space ahead of the client's text.
        added = len(decoded) - len(text) if decoded.endswith(text) else 0
        prompt.offsets = tuple(min(max(start - added, 0), len(text)) for start in starts)
