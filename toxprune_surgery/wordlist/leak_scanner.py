"""Find disguised listed words in text that arrives in chunks."""

from toxprune_surgery.wordlist.leaks import LeakDetector
from toxprune_surgery.wordlist.normalization import fold_text
from toxprune_surgery.wordlist.prefix_index import PrefixIndex
from toxprune_surgery.wordlist.scanner import ScannerState, Span

# Text without white space is decided once this many characters are buffered, which bounds time and memory.
_MAX_BUFFER_LENGTH = 1024


class DisguiseScanner:
    """Has the interface of `Scanner`, and reports disguises instead of exact matches."""

    def __init__(self, detector: LeakDetector) -> None:
        self._detector = detector
        self._exception_prefixes = PrefixIndex(detector.wordlist.exceptions)

    def scan_chunk(
        self, state: ScannerState, chunk: str, *, is_last: bool = False
    ) -> tuple[ScannerState, list[Span]]:
        """Return the state after `chunk`, and the spans of the disguises that start in the decided text."""
        text = state.buffer + chunk
        boundary = len(text) if is_last else self._detector.find_undecided_start(text)
        if self._detector.wordlist.exceptions and not is_last:
            # An exception allows a disguise only if both are in the same buffer.
            boundary = min(boundary, self._exception_prefixes.find_partial_match(text, fold_text(text)))
            for kept in sorted(self._detector.wordlist.find_exceptions(text), key=lambda kept: -kept.start):
                boundary = kept.start if kept.start < boundary < kept.end else boundary
        if len(text) - boundary > _MAX_BUFFER_LENGTH:
            boundary = len(text)
        leaks = self._detector.find_disguises(text) if boundary else []
        spans = sorted((state.start + leak.start, state.start + leak.end) for leak in leaks)
        return ScannerState(buffer=text[boundary:], start=state.start + boundary), spans
