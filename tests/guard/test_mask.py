import json

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import TokenMask, ToxPruneError, plan, prune
from toxprune_surgery.wordlist.matcher import WordList

STRATEGIES = {"greedy": {}, "beams": {"num_beams": 4}}


@pytest.fixture(scope="module")
def pruned_setup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mask")
    source = tiny.save_checkpoint(directory / "source")
    wordlist = WordList([*tiny.WORDS, *" ".join(tiny.TEXT).split()[::2]])
    prune(source, wordlist, policy="subwords", output=directory / "pruned", verify="none")
    return source, directory / "pruned", TokenMask(plan(source, wordlist, policy="subwords"))


def generate_tokens(directory, **settings):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(list("0123456789"), return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(directory).generate(**inputs, max_new_tokens=12, **settings)
    return [tokenizer.convert_ids_to_tokens(row) for row in output.tolist()]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mask_generation_matches_pruned_checkpoint(pruned_setup, strategy):
    source, pruned, mask = pruned_setup
    settings = STRATEGIES[strategy]
    expected = generate_tokens(pruned, **settings)
    assert generate_tokens(source, logits_processor=[mask], **settings) == expected
    assert generate_tokens(source, **settings) != expected


def test_mask_distribution_matches_pruned_checkpoint(pruned_setup):
    source, pruned, mask = pruned_setup
    probabilities = []
    for directory, processor in ((source, mask), (pruned, TokenMask([]))):
        ids = AutoTokenizer.from_pretrained(directory)("0", return_tensors="pt").input_ids
        probabilities.append(
            processor(ids, AutoModelForCausalLM.from_pretrained(directory)(ids).logits[:, -1]).softmax(-1)
        )
    torch.testing.assert_close(probabilities[0][probabilities[0] > 0], probabilities[1][0])


def test_mask_exports_match_pruned_checkpoint(pruned_setup):
    source, pruned, mask = pruned_setup
    assert generate_tokens(source, suppress_tokens=mask.suppress_tokens()) == generate_tokens(pruned)
    request = json.loads(json.dumps({"logit_bias": mask.logit_bias()}))
    sequence_bias = [[[int(token_id)], float(bias)] for token_id, bias in request["logit_bias"].items()]
    assert generate_tokens(source, sequence_bias=sequence_bias) == generate_tokens(pruned)
    assert TokenMask([7]).logit_bias() == {"7": -100}


def test_mask_rejects_negative_id():
    with pytest.raises(ToxPruneError, match="not a token id"):
        TokenMask([3, -1])
