"""Read the prompt length and maximum length of the current `generate()` call from its stack frame.

transformers passes a logits processor only `input_ids` and `scores`, so this module depends on private
names: the methods in `_DECODING_LOOPS` and their locals `input_ids` and `stopping_criteria`.
tests/guard/test_generation_context.py fails if those change. Without such a frame, the guard assumes that
generation can stop at any token, which blocks some clean words but never lets an entry through.
"""

import inspect
from typing import NamedTuple

from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

_ASSISTED_LOOP = "_assisted_decoding"
_DECODING_LOOPS = ("_sample", "_beam_search", _ASSISTED_LOOP)


class GenerationContext(NamedTuple):
    """The state of the `generate()` call that invoked the logits processor."""

    call_identity: object  # an object that is unique to one call of generate()
    sequence_length: int  # excluding the unverified draft tokens of assisted decoding
    max_length: int | None  # None if another criterion, such as max_time, can stop generation at any token


def get_generation_context() -> GenerationContext | None:
    """Return the context of the enclosing decoding loop, or None outside `generate()`."""
    loop_frame, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        name = frame.f_code.co_name
        # An assistant model drafts in a nested loop. The outer, verifying loop is the relevant one.
        if name in _DECODING_LOOPS and (loop_frame is None or name == _ASSISTED_LOOP):
            loop_frame = frame
    local_variables = loop_frame.f_locals if loop_frame else {}
    criteria, input_ids = local_variables.get("stopping_criteria"), local_variables.get("input_ids")
    if not isinstance(criteria, StoppingCriteriaList) or input_ids is None:
        return None
    has_known_length = all(type(criterion) in (MaxLengthCriteria, EosTokenCriteria) for criterion in criteria)
    return GenerationContext(criteria, input_ids.shape[1], criteria.max_length if has_known_length else None)
