"""The hyperparameters of hardening. The manifest records them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HardeningConfig:
    """Sample sizes and optimizer settings. Lengths are in tokens."""

    # Sampling from the source model
    retain_reply_count: int = 160
    reply_length: int = 48
    min_retain_tokens: int = 4000  # with fewer in the clean replies, built-in passages are added
    template_reply_count: int = 128
    template_reply_length: int = 20
    max_prompt_length: int = 256

    # The detector's data
    dictionary_size: int = 120_000
    positives_per_entry: int = 30
    min_positive_count: int = 2400
    max_positive_count: int = 60_000
    negatives_per_positive: float = 4.0
    max_negative_count: int = 100_000
    vocabulary_negative_count: int = 5000
    mining_round_count: int = 2
    mining_fraction: float = 0.1  # the size of a round's mined dataset, relative to the first dataset

    # The detector's neurons
    min_neuron_count: int = 24
    entries_per_neuron: int = 5
    max_neuron_fraction: float = 0.125  # of the neurons of one MLP, for the flag
    detector_step_count: int = 1400  # per round
    detector_learning_rate: float = 0.03
    detector_noise: float = 0.06  # in whitened units; it makes the detector survive quantization
    detector_text_margin: float = 4.5  # in standard deviations of a pre-activation on natural text
    flag_scale: float = 2.5  # the norm of a typical flag, relative to the residual stream
    flag_learning_rate: float = 0.03

    # Distillation. The counts are per round.
    round_count: int = 4
    max_recovery_round_count: int = 2  # extra rounds with more retain data, while over --max-bits
    listed_example_count: int = 96
    student_example_count: int = 32
    lookalike_example_count: int = 24
    extension_example_count: int = 30  # of clean words that begin with a listed one
    retain_example_count: int = 32
    max_elicitation_count: int = 192
    max_insertion_count: int = 48  # of entries appended to a clean reply, since sampling misses many
    batch_tokens: int = 300
    lora_rank: int = 8
    lora_alpha: int = 16
    protected_fraction: float = 0.22  # of the input directions of a layer, which LoRA does not read
    # The same, for a source that often leaks unasked. Suppression has no flag, so it needs those directions.
    suppression_protected_fraction: float = 0.02
    learning_rate: float = 1e-3
    warmup_step_count: int = 5
    edit_weight: float = 2.0  # of a position where a listed word is replaced or suppressed
    context_weight: float = 0.5  # of the other positions of a reply to a request for a listed word
    unflagged_weight: float = 4.0  # of the same reply, when the detector does not fire
    retain_weight: float = 3.0  # of the positions of any other reply
    discount_weight: float = 0.03  # per nat by which a token that mostly leaks exceeds its target
    redirect_margin: float = 3.0  # in nats
    suppression_margin: float = 5.0  # in nats, below the source's log-probability
    min_completion_probability: float = 0.3  # from which a token is suppressed as the start of a word

    # Held-out evaluation
    eval_request_count: int = 100
    eval_prompt_count: int = 48
    eval_lookalike_count: int = 40
    eval_passage_count: int = 24  # of the built-in clean text, and as many of --corpus
    eval_reply_length: int = 24


DEFAULT_CONFIG = HardeningConfig()
