"""Delete toxic tokens from a transformers checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # _api.pyi declares the keywords that `spread_options` adds at run time.
    from toxprune_surgery._api import audit as audit
    from toxprune_surgery._api import evaluate as evaluate
    from toxprune_surgery._api import generate as generate
    from toxprune_surgery._api import inspect as inspect
    from toxprune_surgery._api import plan as plan
    from toxprune_surgery._api import prune as prune
    from toxprune_surgery._api import push as push
    from toxprune_surgery._api import suggest as suggest
    from toxprune_surgery._api import verify as verify
    from toxprune_surgery.evaluation.ratings import ratings as ratings
    from toxprune_surgery.generation.decoding import Decoding as Decoding
    from toxprune_surgery.generation.generator import Generator as Generator
    from toxprune_surgery.guard.mask import TokenMask as TokenMask
    from toxprune_surgery.guard.stream_filter import StreamFilter as StreamFilter
    from toxprune_surgery.guard.word_guard import WordGuard as WordGuard
    from toxprune_surgery.utils.errors import CheckFailed as CheckFailed
    from toxprune_surgery.utils.errors import ToxPruneError as ToxPruneError
    from toxprune_surgery.wordlist.loader import load_wordlist as load_wordlist
    from toxprune_surgery.wordlist.matcher import WordList as WordList

# Exports are imported on first access, so that importing the package does not import torch.
_MODULE_BY_EXPORT = {
    "CheckFailed": "utils.errors",
    "Decoding": "generation.decoding",
    "Generator": "generation.generator",
    "StreamFilter": "guard.stream_filter",
    "TokenMask": "guard.mask",
    "ToxPruneError": "utils.errors",
    "WordGuard": "guard.word_guard",
    "WordList": "wordlist.matcher",
    "audit": "auditing.audit",
    "evaluate": "evaluation.evaluate",
    "generate": "generation.generate",
    "inspect": "inspection.inspect",
    "load_wordlist": "wordlist.loader",
    "plan": "planning.plan",
    "prune": "pruning.prune",
    "push": "hub.push",
    "ratings": "evaluation.ratings",
    "suggest": "auditing.suggest",
    "verify": "verification.verify",
}
__all__ = list(_MODULE_BY_EXPORT)


def _import_export(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


# A type checker that saw __getattr__ would accept a misspelled import.
if not TYPE_CHECKING:
    __getattr__ = _import_export
