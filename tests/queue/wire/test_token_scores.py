"""Entities from given labels, for the tokenizers and schemes that the real model's test does not have."""

import numpy as np
import pytest

from tailrace import Result, TokenScores


def tagged(text, *tokens):
    """Each token is its start, its end and its label."""
    labels = sorted({label for _, _, label in tokens})
    scores = np.eye(len(labels), dtype=np.float32)[[labels.index(label) for _, _, label in tokens]]
    return TokenScores(labels, scores, text, np.array([token[:2] for token in tokens]))


CASES = {
    "a token has its leading space": (
        tagged("in New York, now", (0, 2, "O"), (2, 6, "B-LOC"), (6, 11, "I-LOC"), (11, 12, "O")),
        [("LOC", "New York")],
    ),
    "a word has its first token's label": (
        tagged("Tailrace is", (-1, -1, "B-PER"), (0, 4, "B-ORG"), (4, 8, "B-LOC"), (9, 11, "O")),
        [("ORG", "Tailrace")],
    ),
    "a word's first token is its space": (
        tagged("to Åre", (0, 2, "O"), (2, 3, "B-LOC"), (3, 4, "O"), (3, 4, "O"), (4, 6, "O")),
        [("LOC", "Åre")],
    ),
    "that space is trimmed to nothing": (
        tagged("to Åre", (0, 2, "O"), (3, 3, "B-LOC"), (3, 4, "O"), (4, 6, "O")),
        [("LOC", "Åre")],
    ),
    "white space alone is no entity": (
        tagged("a\r\n  Bo", (0, 1, "O"), (1, 3, "B-ORG"), (3, 4, "O"), (4, 7, "B-PER")),
        [("PER", "Bo")],
    ),
    "a combining mark is part of its word": (
        tagged("Zoe\u0308s", (0, 3, "B-PER"), (3, 4, "O"), (4, 5, "O")),
        [("PER", "Zoe\u0308s")],
    ),
    "a script has no spaces": (
        tagged(
            "私はトヨタへ", (0, 1, "O"), (0, 1, "ORG"), (1, 2, "O"), (2, 4, "ORG"), (4, 5, "ORG"), (5, 6, "O")
        ),
        [("ORG", "トヨタ")],
    ),
    "labels say where an entity ends": (
        tagged("a b c d e", (0, 1, "B-X"), (2, 3, "E-X"), (4, 5, "I-X"), (6, 7, "S-X"), (8, 9, "L-X")),
        [("X", "a b"), ("X", "c"), ("X", "d"), ("X", "e")],
    ),
    "labels have no prefix": (
        tagged("a b c", (0, 1, "first-name"), (2, 3, "first-name"), (4, 5, "last-name")),
        [("first-name", "a b"), ("last-name", "c")],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_tokens_form_entities(case):
    tokens, expected = CASES[case]
    entities = tokens.entities()
    assert [(entity.label, entity.text) for entity in entities] == expected
    assert all(tokens.text[entity.start : entity.end] == entity.text for entity in entities)


def test_each_strategy_labels_a_word_in_its_own_way():
    scores = np.array([[0.5, 0.1, 0.4], [0.0, 0.6, 0.4], [0.2, 0.3, 0.5]], np.float32)
    tokens = TokenScores(["X", "Y", "Z"], scores, "abc", np.array([[0, 1], [1, 2], [2, 3]]))
    for strategy, label, score in ("first", "X", 0.5), ("max", "Y", 0.6), ("average", "Z", 1.3 / 3):
        [entity] = tokens.entities(strategy)
        assert (entity.label, entity.text, entity.score) == (label, "abc", pytest.approx(score))
    assert [entity.label for entity in tokens.entities("simple")] == ["X", "Y", "Z"]
    with pytest.raises(ValueError, match="must be one of"):
        tokens.entities("best")


def test_a_result_is_split_only_among_its_own_inputs():
    with pytest.raises(ValueError, match="not that of a token_classify"):
        TokenScores.split(Result(pooled=np.ones((1, 2)), labels=["a", "b"]), ["x"])
    with pytest.raises(ValueError, match="for 1 inputs, not 2"):
        TokenScores.split(Result(pooled=np.ones((1, 2)), labels=["a", "b"], token_counts=[1]), ["x", "y"])
