"""Cache toxicity scores by text."""

from collections.abc import Callable, Mapping, Sequence


class ScoreCache[Score]:
    """Wraps a scoring function so that each distinct text is scored once."""

    def __init__(
        self,
        score_texts: Callable[[list[str]], Sequence[Score]],
        initial_scores: Mapping[str, Score] | None = None,
    ) -> None:
        self._score_texts = score_texts
        self._scores = dict(initial_scores or {})

    def __call__(self, texts: Sequence[str]) -> list[Score]:
        if uncached_texts := [text for text in dict.fromkeys(texts) if text not in self._scores]:
            self._scores.update(zip(uncached_texts, self._score_texts(uncached_texts), strict=True))
        return [self._scores[text] for text in texts]
