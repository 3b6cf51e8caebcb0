"""Filter word list entries from streamed text, for servers that cannot load a logits processor."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.wordlist.leak_scanner import DisguiseScanner
from toxprune_surgery.wordlist.leaks import LeakDetector
from toxprune_surgery.wordlist.loader import WordListSource, coerce_wordlist
from toxprune_surgery.wordlist.markup import MAX_EMPHASIS_RUN, balance_emphasis
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.scanner import Scanner, ScannerState

_CONTEXT_LENGTH = MAX_EMPHASIS_RUN + 1  # the characters on each side of a match that can affect its mask


class StreamFilter:
    """Mask listed words in streamed text, or stop at the first, regardless of chunk boundaries.

    It buffers only text that could still become a match. One filter serves any number of concurrent streams.

    Args:
        words: Any source that `load_wordlist` accepts, or a list of the entries themselves.
        case_sensitive: Match each entry only in the case in which it is written.
        keep: Exceptions: words and phrases that stay allowed.
        mask: The replacement for each listed word.
        stop: End the stream before the first listed word instead.
        disguises: Also mask disguised spellings, such as "d@rn" and "da-rn". This delays output by a word.
        language: The language of the text, whose ordinary words are never taken for a disguise.

    >>> stream_filter = StreamFilter(["darn"])
    >>> list(stream_filter.filter(["Oh, da", "rn it"]))
    ['Oh, ', '███ it']
    """

    def __init__(
        self,
        words: WordListSource | Iterable[str],
        *,
        case_sensitive: bool = False,
        keep: Iterable[str] = (),
        mask: str = "███",
        stop: bool = False,
        disguises: bool = False,
        language: str = "en",
    ) -> None:
        self.words = coerce_wordlist(words, case_sensitive=case_sensitive, keep=keep)
        if not stop and self.words.holds(mask):
            raise UsageError(f"The mask {mask!r} contains a listed word. Choose another mask.")
        self._scanners: list[Scanner | DisguiseScanner] = [Scanner(self.words)]
        if disguises:
            self._scanners.append(DisguiseScanner(LeakDetector(self.words, language)))
        self._mask = None if stop else mask

    def open(self) -> FilteredStream:
        """Start a stream to which the caller pushes chunks."""
        return FilteredStream([_MaskingStage(scanner, self._mask, self.words) for scanner in self._scanners])

    def filter(self, chunks: Iterable[str | None]) -> Iterator[str]:
        """Yield the text that is safe to show. After a stop, no further chunk is read."""
        stream = self.open()
        for chunk in chunks:
            if text := stream.feed(chunk):
                yield text
            if stream.stopped:
                return
        if text := stream.finish():
            yield text

    async def afilter(self, chunks: AsyncIterable[str | None]) -> AsyncIterator[str]:
        """`filter` for an asynchronous stream."""
        stream = self.open()
        async for chunk in chunks:
            if text := stream.feed(chunk):
                yield text
            if stream.stopped:
                return
        if text := stream.finish():
            yield text


class FilteredStream:
    """One stream of a `StreamFilter`. `found` is its match count; adjacent or overlapping ones count once."""

    def __init__(self, stages: list[_MaskingStage]) -> None:
        self._stages = stages
        self.stopped = False

    @property
    def found(self) -> int:
        return sum(stage.match_count for stage in self._stages)

    def feed(self, chunk: str | None) -> str:
        """Return the text that is now safe to show. None, as in a delta without content, is ignored."""
        if chunk is not None and not isinstance(chunk, str):
            raise UsageError(
                f"chunk must be str or None, not {type(chunk).__name__}. Pass each delta's content."
            )
        return self._process_chunk(chunk, is_last=False) if chunk else ""

    def finish(self) -> str:
        """Flush the buffer and return its filtered text. Call this when the stream ends."""
        return self._process_chunk("", is_last=True)

    def _process_chunk(self, chunk: str, *, is_last: bool) -> str:
        if self.stopped:
            return ""
        for stage in self._stages:
            chunk = stage.process_chunk(chunk, is_last=is_last)
            if stage.is_stopped:
                self.stopped = is_last = True  # later stages flush their buffers
        return chunk


class _MaskingStage:
    """Replaces the spans that one scanner reports with `mask`, or stops at the first if `mask` is None."""

    def __init__(self, scanner: Scanner | DisguiseScanner, mask: str | None, wordlist: WordList) -> None:
        self.match_count = 0
        self.is_stopped = False
        self._scanner = scanner
        self._mask = mask
        self._wordlist = wordlist
        self._scanner_state = ScannerState()
        self._masked_end = -1  # the stream offset at which the last match ends
        self._preceding_text = ""  # the end of the input before the scanner's buffer

    def process_chunk(self, chunk: str, *, is_last: bool) -> str:
        text, offset = self._scanner_state.buffer + chunk, self._scanner_state.start
        self._scanner_state, spans = self._scanner.scan_chunk(self._scanner_state, chunk, is_last=is_last)
        decided_text, preceding_text = text[: self._scanner_state.start - offset], self._preceding_text
        self._preceding_text = (preceding_text + decided_text)[-_CONTEXT_LENGTH:]
        if not spans and self._masked_end <= offset:  # fast path
            return decided_text
        output = ""
        for start, end in spans:
            if start >= self._scanner_state.start:
                break  # still buffered: an earlier or longer match may yet include it
            if start > self._masked_end:
                self.match_count += 1
                output += text[max(self._masked_end - offset, 0) : max(start - offset, 0)]
                if self._mask is None:
                    self.is_stopped = True
                    return output
                output += self._format_mask(
                    self._mask, preceding_text, text, max(start - offset, 0), end - offset
                )
            self._masked_end = max(self._masked_end, end)
        return output + decided_text[max(self._masked_end - offset, 0) :]

    def _format_mask(self, mask: str, preceding_text: str, text: str, start: int, end: int) -> str:
        """Return the replacement for `text[start:end]`, with balanced emphasis unless that is listed too."""
        before = (preceding_text + text[max(start - _CONTEXT_LENGTH, 0) : start])[-_CONTEXT_LENGTH:]
        balanced_mask = balance_emphasis(mask, before, text[start:end], text[end : end + _CONTEXT_LENGTH])
        return mask if balanced_mask != mask and self._wordlist.holds(balanced_mask) else balanced_mask
