import re
import unicodedata

import numpy as np
import pytest

from fused_ntm import text
from fused_ntm.text.detokenizer import CharacterDetokenizer, WordDetokenizer
from fused_ntm.text.generation import sample_token
from fused_ntm.text.tokens import END, PARAGRAPH, UNKNOWN, normalize_text, split_tokens
from tests.text.samples import ANIMALS, BOOK, TINY


@pytest.mark.parametrize(
    "original",
    [
        'The Fox said, "Well, I don\'t know." Then he left; it was late!',
        '"Oh!" cried the Fox. "Go," he said, "and stay away." He sighed: "No."',
        "A Title\n\nThe dogs' fir-tree (a big one)--and _only_ that... fell. Why?",
        "He wrote 'no' for $5, or 10% & more: [bold]",
        "¿Qué pasa? «Nada», dijo él – nada. Élan. Жил кот.",
        "狐は言った。「はい」、と。",
    ],
)
def test_word_detokenizer_round_trip(original):
    vocabulary = text.Vocabulary("words", False, [], {"fox": "Fox", "i": "I", "title": "Title"})
    detokenizer = WordDetokenizer()
    for token in split_tokens(normalize_text(original), "words"):
        detokenizer.append_token(token.lower(), vocabulary)
    assert str(detokenizer) == original


@pytest.mark.parametrize(
    "original", ['It fell."', 'It fell."\n\nSo.', 'It fell", he said, "at last."', "A big_."]
)
def test_word_detokenizer_attaches_trailing_delimiter(original):
    detokenizer = WordDetokenizer()
    for token in split_tokens(original, "words"):
        detokenizer.append_token(token.lower(), text.Vocabulary("words", False, [], {}))
    detokenizer.end_clause()
    assert str(detokenizer) == original


def test_draft_strips_leading_paragraph_and_attaches_final_quote(run):
    draft = run.draft("\r\n \r\nthe fox")
    assert (str(draft), draft.suggest()) == ("The fox", run.suggest("the fox"))
    assert str(draft.pick(".").pick('"').pick(END)) == 'The fox."'
    assert END not in dict(run.draft().pick(PARAGRAPH).suggest(10_000))


def test_character_detokenizer_restores_capitals():
    original = 'A title\n\nIt is 3.5 m.\n"Is it?" Yes,\nit is.'
    for keep_case, expected in [(False, original), (True, original.lower())]:
        detokenizer = CharacterDetokenizer()
        for character in original.lower():
            detokenizer.append_token(character, text.Vocabulary("chars", keep_case, [], {}))
        assert str(detokenizer) == expected


def test_generate_greedy_reproduces_learned_story(run):
    draft = run.draft("THE OWL\n\none day the Owl went to the mill, and found a pebble").generate(
        temperature=0
    )
    ending = r' there\. The \w+ said, "I don\'t like the \w+\."\n\nLook before you leap\.'
    assert re.fullmatch(
        rf"THE OWL\n\none day the Owl went to the mill, and found a pebble{ending}", str(draft)
    )
    assert draft.ended


def test_generate_seed_is_reproducible_and_top_1_is_greedy(run):
    stories = [run.generate(temperature=1.5, seed=seed) for seed in (1, 1, 2, None, None)]
    assert stories[0] == stories[1]
    assert len(set(stories)) == 4
    assert (
        run.generate(top_k=1, temperature=9) == run.generate(temperature=0) == run.generate(temperature=1e-30)
    )


def test_generate_length_counts_new_tokens(run):
    assert len(run.vocabulary.split_text(run.generate("The Fox", temperature=0, length=5))) == 7


@pytest.mark.parametrize("temperature", [0, 1, 1e300])
def test_unknown_token_is_never_generated_or_suggested(run, temperature):
    prompt = "The Fox\n\nOne day the Fox went to the mill, and found a"  # always unknown in training
    assert not any("<" in run.generate(prompt, temperature=temperature, seed=seed) for seed in range(20))
    suggestions = dict(run.suggest(prompt, top=10_000))
    assert set(run.vocabulary.tokens) - set(suggestions) == {UNKNOWN}
    assert sum(suggestions.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("temperature", "top_k", "weights"),
    [(1, None, [1, 0, 4, 3, 2]), (0.5, 9, [1, 0, 16, 9, 4]), (1, 2, [0, 0, 4, 3, 0])],
)
def test_sample_token_follows_softmax(temperature, top_k, weights):
    logits = np.log(np.float32([1, 1, 4, 3, 2])) + 100
    logits[1], rng = -np.inf, np.random.default_rng(0)
    counts = np.bincount([sample_token(logits, temperature, top_k, rng) for _ in range(4000)], minlength=5)
    assert counts / 4000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)
    assert ((counts == 0) == np.equal(weights, 0)).all()


def test_suggest_ranks_learned_words(run):
    suggestions = run.suggest("The Fox\n\nOne day the Fox went to the")
    assert len(suggestions) == 10
    assert {token for token, _ in suggestions[:4]} == {"river", "café", "mill", "orchard"}
    assert [p for _, p in suggestions] == sorted((p for _, p in suggestions), reverse=True)
    assert run.suggest("THE", top=1)[0].token.title() in ANIMALS
    assert END not in dict(run.suggest(top=10_000))


def test_draft_decodes_each_token_once(run):
    decoded_ids = []
    draft = text.Draft(lambda ids, state: decoded_ids.extend(ids) or run._decoder(ids, state), run.vocabulary)
    story = str(draft.type("The Fox").generate(temperature=0, length=20))
    assert decoded_ids[1:] == run.vocabulary.encode_tokens(run.vocabulary.split_text(story))[:-1]


def test_draft_rejects_non_finite_logits(run):
    draft = text.Draft(lambda ids, state: (np.float32([0, 0, np.nan]), None), run.vocabulary)
    for call in (draft.generate, draft.suggest):
        with pytest.raises(RuntimeError, match="not finite"):
            call()


def test_draft_pick_matches_type_and_copy_is_independent(run):
    draft = run.draft("the").pick("fox")
    initial_suggestions = draft.suggest()
    duplicate = draft.copy().type("zebra").type(", [b]x[/b] “").pick("i")
    duplicate.suggest()
    assert (str(draft), str(duplicate)) == ("The Fox", "The Fox zebra, [b]x[/b] “I")
    assert draft.suggest() == initial_suggestions == run.suggest("THE FOX")
    assert draft.pick("went").suggest() == run.suggest("the fox went")
    with pytest.raises(ValueError, match="'zebra' is not in the vocabulary"):
        draft.pick("zebra")


@pytest.mark.parametrize("unit", ["words", "chars"])
def test_generate_removes_control_characters(write_file, tmp_path, unit):
    file = write_file(BOOK.replace(" the ", " the \x1b[31m\x07\x9b\u202e\x08 "))
    run = text.train(file, out=tmp_path / "run", tokens=unit, epochs=1, **TINY)
    generated = run.generate("a\x1b]0;b\x07\udcff", temperature=5, seed=0) + "".join(run.vocabulary.tokens)
    assert generated.startswith("A]0;b")
    assert {character for character in generated if unicodedata.category(character)[0] == "C"} <= {"\n"}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0},
        {"length": 0},
        {"length": 10**7},
        {"seed": -1},
    ],
    ids=str,
)
def test_generate_rejects_invalid_options(run, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        run.generate(**options)
