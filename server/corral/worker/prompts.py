"""From each kind of prompt to its tokens."""

from array import array
from dataclasses import dataclass
from itertools import chain

from corral.engine.prompt import Prompt, Window
from corral.engine.radix import common_length
from corral.engine.sequence import Span
from corral.engine.text import TextStream
from corral.errors import InvalidRequest
from corral.markers import MEDIA_PLACE
from corral.protocol import Generate, Infill, Rendered, Text
from corral.worker.media import MediaReader
from corral.worker.tokenizer import Tokenizer

_SHORTEST_CHECKPOINT = 32
_LONGEST_MEAN_TOKEN = 64
"""In characters, over a whole prompt. Real text has about four."""


@dataclass
class PromptReader:
    tokenizer: Tokenizer
    ctx_size: int
    rewinds: bool
    media: MediaReader | None

    def read(self, job: Generate, source: Rendered | Infill | Text) -> Prompt:
        param = "messages" if isinstance(source, Rendered) else "prompt"
        if isinstance(source, Rendered | str) and not job.sliding:
            # Tokenizing megabytes that cannot fit would hold up everyone who comes next.
            text = source if isinstance(source, str) else source.text
            self._check_length(len(text) // _LONGEST_MEAN_TOKEN, param)
        prompt, vocab = self._tokenized(source), self.tokenizer.vocab
        if not prompt.tokens:  # The model writes from the start of a new document, as OpenAI's do.
            prompt.tokens = [token for token in (vocab.bos, vocab.eos) if token is not None][:1]
        if not prompt.tokens or prompt.tokens[-1] < 0:
            raise InvalidRequest("The prompt must end in text.", param=param)
        if job.echo:
            self._echo(prompt, source, scored=job.logprobs is not None)
        if job.sliding:
            self._slide(job, prompt)
        else:
            self._check_length(len(prompt.tokens), param)
        if job.cache_scope is not None:
            prompt.boundaries = self._boundaries(prompt, source)
            if job.sampling.repeatable:
                # A repeat finds all but the last token, and computes it alone.
                prompt.boundaries |= {len(prompt.tokens) - 1}
        return prompt

    def rendered(self, source: Rendered, end: int | None = None) -> Prompt:
        """The tokens of the text up to `end`, with its media in their places."""
        text, *rest = MEDIA_PLACE.split(source.text[:end])
        prompt = Prompt(self.tokenizer.open(self.tokenizer.encode_rendered(text)))
        for index, text in zip(rest[::2], rest[1::2], strict=True):
            assert self.media is not None
            # Before more are read: each holds its pixels until it is encoded.
            self._check_length(len(prompt.tokens), "messages")
            cells, at = self.media.cells(source.media[int(index)]), len(prompt.tokens)
            prompt.spans += [Span(s.start + at, s.end + at, *s[2:]) for s in cells.spans]
            prompt.tokens += cells.tokens + self.tokenizer.encode_rendered(text)
        return prompt

    def _tokenized(self, source: Rendered | Infill | Text) -> Prompt:
        tokenizer = self.tokenizer
        match source:
            case Rendered():
                return self.rendered(source)
            case Infill():
                return Prompt(tokenizer.open(self._infill(source)))
            case str():
                return Prompt(tokenizer.open(tokenizer.encode(source, parse_special=True)))
        return Prompt(tokenizer.checked(source, "prompt"))

    def _check_length(self, length: int, param: str) -> None:
        if length >= self.ctx_size:
            raise InvalidRequest(
                # Agents shorten their history when they find Anthropic's or OpenAI's wording.
                f"The prompt is too long: {length} tokens > {self.ctx_size - 1} maximum. This "
                f"model's maximum context length is {self.ctx_size} tokens, the reply included.",
                param=param,
                code="context_length_exceeded",
            )

    def _boundaries(self, prompt: Prompt, source: object) -> frozenset[int]:
        if self.rewinds:  # Every length can be resumed from; only a disk cares for this one.
            return frozenset([len(prompt.tokens)])
        lengths = [len(prompt.tokens) - 1]
        if isinstance(source, Rendered) and source.boundaries and not prompt.dropped:
            starts = (self.rendered(source, end).tokens for end in source.boundaries)
            whole = array("i", prompt.tokens[:-1])
            lengths = [common_length(array("i", start), whole) for start in starts]
        lengths += [span.end for span in prompt.spans[-1:]]  # for another question about it
        return frozenset(length for length in lengths if length >= _SHORTEST_CHECKPOINT)

    def _slide(self, job: Generate, prompt: Prompt) -> None:
        """Settle the sizes of the window, and drop from the prompt what it cannot hold."""
        assert job.sliding is not None
        asked = job.sliding
        param = "kv_window" if asked.window else "ctx_shift"
        if prompt.spans or prompt.offsets:
            raise InvalidRequest(f"{param} does not go with media or a scored prompt.", param=param)
        size = min(asked.window or self.ctx_size, self.ctx_size)
        keep = len(prompt.tokens) if asked.keep < 0 else asked.keep
        if not asked.window and asked.keep >= 0:
            keep += len(self.tokenizer.opening)
        if keep > size - 4:
            raise InvalidRequest(
                f"Keeping {keep} tokens leaves no room to slide in {size}.",
                param="kv_sink" if asked.window else "n_keep",
            )
        # Blocks, because each slide touches the whole memory and equal cuts keep the prefix cache.
        block = (size - keep) // (4 if asked.window else 2)
        block = min(asked.discard or block, size - keep - 1)
        prompt.window = Window(size, keep, block)
        excess = len(prompt.tokens) - size + 1
        if excess > 0:
            prompt.dropped = -(-excess // block) * block
            del prompt.tokens[keep : keep + prompt.dropped]

    def _infill(self, source: Infill) -> list[int]:
        vocab = self.tokenizer.vocab

        def marked(marker: int | None, text: str) -> list[int]:
            tokens = self.tokenizer.encode_exactly(text.encode())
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

    def _echo(self, prompt: Prompt, source: object, *, scored: bool) -> None:
        stream, parts, starts = TextStream(), [], []
        for token in prompt.tokens:
            starts.append(stream.length)
            parts.append(stream.push(self.tokenizer.vocab.piece(token)))
        spelt = "".join(parts)
        prompt.echo = text = source if isinstance(source, str) else spelt
        # Tokenizing may have put a start token or a space ahead of the client's text.
        added = len(spelt) - len(text) if spelt.endswith(text) else 0
        if scored:
            prompt.offsets = tuple(min(max(start - added, 0), len(text)) for start in starts)
