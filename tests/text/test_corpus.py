import tracemalloc
import unicodedata

import pytest

from fused_ntm.text import Reading, loading, read_corpus
from fused_ntm.text.tokens import END, PARAGRAPH, UNKNOWN, normalize_text, split_tokens
from tests.text.samples import BOOK, GAP, make_stories


def decode_stream(corpus, stream):
    return [corpus.vocabulary.tokens[index] for index in stream.tolist()]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\"Don't,\" said the dogs' king--twice...", "\" Don't , \" said the dogs ' king -- twice ..."),
        ("a fir-tree - 3.14, 1,000.", "a fir - tree – 3.14 , 1,000 ."),
        ("one\ntwo\n \n\nthree", f"one two {PARAGRAPH} three"),
        ("_so_ <end> [b]", "_ so _ < end > [ b ]"),
        ("Жил-был кот. Ο λύκος;", "Жил - был кот . Ο λύκος ;"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया ।"),
        ("كَتَبَ، می\u200cروم", "كَتَبَ ، می\u200cروم"),
        ("狐はcatを見た。여우가 왔다", "狐 は cat を 見 た 。 여우가 왔다"),
        ("น้ำดี", "น้ ำ ดี"),
        ("hi👩\u200d💻👍🏽", "hi 👩\u200d💻 👍🏽"),
        ("ﬁne co\xadop\x07\u202e x\x9b\x00y", "fine coop xy"),
    ],
)
def test_split_tokens_words(content, expected):
    assert list(split_tokens(normalize_text(content), "words")) == expected.split(" ")


def test_split_tokens_chars_keeps_newlines_and_collapses_spaces():
    assert "".join(split_tokens(normalize_text("a \tb  \r\n  c\n\n\nd\x1b"), "chars")) == "a b\nc\n\nd"


LICENSE = (
    "The Project Gutenberg eBook of Tales\n\nFree for anyone.\n\n\n"
    "*** START OF THE PROJECT GUTENBERG EBOOK TALES\nAND MORE ***\n\n\n\n\n"
    "Produced by A and\nB.\n\n\n\n\n{}\n\n\n\n"
    "End of Project Gutenberg's Tales\n\n*** END OF THE PROJECT GUTENBERG EBOOK TALES ***\n\nTerms of use.\n"
)
HALVES = GAP.join(list(make_stories())[:20]), GAP.join(list(make_stories())[20:])
FILE_VARIANTS = {
    "byte-order mark": "\ufeff" + BOOK,
    "crlf": BOOK.replace("\n", "\r\n"),
    "cr": BOOK.replace("\n", "\r"),
    "trailing spaces": BOOK.replace("\n", " \t\r\n"),
    "decomposed": unicodedata.normalize("NFD", BOOK),
    "curly": BOOK.replace('"I', "“I").replace('."', ".”").replace("'", "’"),
    "CRLF converted twice": BOOK.replace("\n", "\r\r\n"),
    "color codes": BOOK.replace("Fox", "\x1b[?25l\x1b[1;38:5:1mFox\x1b(B\x1b[m"),
    "no-break spaces": BOOK.replace(" ", "\xa0"),
    "blank lines around": GAP + BOOK + GAP,
    "no last line feed": BOOK.rstrip(),
    "license": "\ufeff" + LICENSE.format(BOOK).replace("\n", "\r\n"),
    "two licensed books": "".join(map(LICENSE.format, HALVES)),
}


@pytest.mark.parametrize("unit", ["words", "chars"])
@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_read_corpus_is_invariant_to_file_format(book, write_file, variant, unit):
    expected, actual = (
        read_corpus(file, Reading(tokens=unit)) for file in (book, write_file(FILE_VARIANTS[variant]))
    )
    assert actual.vocabulary == expected.vocabulary
    assert actual.training.tolist() == expected.training.tolist()
    assert actual.held_out.tolist() == expected.held_out.tolist()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_read_corpus_requires_explicit_non_utf8_encoding(book, write_file, encoding):
    file = write_file(BOOK.encode(encoding), "old.txt")
    with pytest.raises(ValueError, match=r"old\.txt .*--encoding"):
        read_corpus(file)
    assert (
        read_corpus(file, Reading(encoding=encoding)).compute_digest() == read_corpus(book).compute_digest()
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_read_corpus_rejects_missing_byte_order_mark(write_file, encoding):
    files = [
        write_file(BOOK.encode(encoding), "wide.txt"),
        write_file("an ASCII text of 32 characters. " * 50),
    ]
    with pytest.raises(ValueError, match=rf"book\.txt is not {encoding} text .*save it as UTF-8"):
        read_corpus(files, Reading(encoding=encoding))


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-be", "shift_jis"])
def test_read_corpus_decoding_error_guesses_no_encoding(write_file, encoding):
    with pytest.raises(ValueError, match=r"\): save it as UTF-8, or name its encoding with --encoding$"):
        read_corpus(write_file(("Лиса и ворона. " * 50).encode(encoding)))


@pytest.mark.parametrize(
    ("content", "encoding"), [(BOOK, "UTF8"), (BOOK, "utf-8-sig"), ("a " * 200, "cp1252")], ids=range(3)
)
def test_read_corpus_accepts_equivalent_encoding(write_file, content, encoding):
    file = write_file(content)
    assert (
        read_corpus(file, Reading(encoding=encoding)).compute_digest() == read_corpus(file).compute_digest()
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, r"book\.txt is empty"),
        ("\ufeff \r\n\n", {}, r"book\.txt is empty"),
        (LICENSE.format(""), {}, r"book\.txt is empty"),
        ("word " * 99, {}, r"too little text in .*book\.txt: 99 tokens, and training needs 100"),
        (b"\x89PNG\r\n\x1a\n\0\0" * 99, {}, r"book\.txt is not utf-8 text .*0x89"),
        (b"word \0" * 200, {}, r"book\.txt is not utf-8 text .*NUL"),
        (b"one\ntwo\ncaf\xe9", {}, "byte 0xe9 in position 11"),
        (b"\x81", {"encoding": "cp1252"}, "is not cp1252 text .*0x81"),
        (" ".join(map(str, range(200))), {}, "lower --min-count"),
        (BOOK, {"encoding": "klingon"}, "--encoding must name a text encoding"),
        (BOOK, {"encoding": "base64"}, "--encoding must name a text encoding"),
    ],
    ids=range(11),
)
def test_read_corpus_invalid_file_error_names_cause(write_file, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_corpus(write_file(content), Reading(**options))


def test_read_corpus_rejects_missing_file_and_directory(tmp_path):
    for files, message in [
        (tmp_path, "is a directory"),
        (tmp_path / "no", "does not exist"),
        ([], "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_corpus(files)


def test_read_corpus_checks_size_limit_before_reading(write_file, monkeypatch):
    monkeypatch.setattr(loading, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match=r"second\.txt exceeds the limit of 0\.001 MB"):
        read_corpus([write_file(b"\0" * 600), write_file("x" * 600, "second.txt")])


@pytest.mark.parametrize(
    ("gap", "content", "count"),
    [
        (None, "a\n\nb\n\n\nc\n\n\n\nd\n\n\n\n\n\ne", 3),
        (None, "a\n\nb\n\n\nc\n\n\nd", 3),
        (None, "a\n\nb\n\nc\n\n\n\n", 1),
        (1, "a\nb\n\nc\n\n\nd", 3),
        (4, "a\n\n\n\nb\n\n\n\n\nc", 2),
        (0, "a\n\n\n\n\nb", 1),
        (10**12, "a\n\n\n\n\nb", 1),
    ],
)
def test_split_stories_at_blank_line_runs(gap, content, count):
    assert len(loading.split_stories(content, gap)) == count


def test_held_out_is_every_tenth_story_across_files(book, write_file):
    texts = list(make_stories())
    files = [write_file(GAP.join(texts[:13]), "a.txt"), write_file(GAP.join(texts[13:]), "b.txt")]
    assert read_corpus(files).compute_digest() == read_corpus(book).compute_digest()
    corpus = read_corpus(book, Reading(min_count=1))
    training, held_out = decode_stream(corpus, corpus.training), decode_stream(corpus, corpus.held_out)
    unique_words = [token for token in training if token.startswith("stone")]
    assert unique_words == [f"stone{number}" for number in range(40) if number % 10 != 9]
    assert (corpus.story_count, training.count(END)) == (40, 36)
    assert held_out.count(END) == held_out.count(UNKNOWN) == 4


def test_held_out_is_file_tails_with_few_stories(write_file):
    corpus = read_corpus(
        [write_file("a " * 90 + "b " * 8 + "a", "a.txt"), write_file("b " * 18 + "a", "b.txt")]
    )
    assert decode_stream(corpus, corpus.training) == ["a"] * 90 + [END] + ["b"] * 18 + [END]
    assert decode_stream(corpus, corpus.held_out) == ["b"] * 8 + ["a", END, "a", END]


@pytest.mark.parametrize("tenth_story", ["a", "a b " * 500], ids=["too short", "too long"])
def test_held_out_is_file_tail_with_unrepresentative_tenth_story(write_file, tenth_story):
    corpus = read_corpus(write_file(GAP.join(["a b " * 20] * 9 + [tenth_story])))
    assert len(corpus.held_out) == pytest.approx(len(corpus) / 10, abs=2)


@pytest.mark.parametrize("last_length", range(8, 15))
def test_held_out_tail_split_creates_no_empty_story(write_file, last_length):
    corpus = read_corpus([write_file("a " * 100 + GAP + "a " * last_length), write_file("a", "word.txt")])
    for stream in (corpus.training, corpus.held_out):
        assert f"{END} {END}" not in " ".join([END, *decode_stream(corpus, stream)])
    assert (decode_stream(corpus, corpus.training) + decode_stream(corpus, corpus.held_out)).count(
        "a"
    ) == 101 + last_length


def test_vocabulary_counts_only_training_tokens(write_file):
    texts = ["once twice twice " + "a " * 20] + ["a " * 20] * 8 + ["once once once " + "a " * 20]
    file = write_file(GAP.join(texts))
    corpus = read_corpus(file)
    assert (corpus.vocabulary.tokens, corpus.distinct_token_count) == ([END, UNKNOWN, "a", "twice"], 4)
    assert read_corpus(file, Reading(max_vocabulary=3)).vocabulary.tokens == [END, UNKNOWN, "a"]


def test_vocabulary_case_folding_and_spellings(book):
    folded, cased = (read_corpus(book, Reading(keep_case=keep)).vocabulary for keep in (False, True))
    assert {"the", "The", "THE"} & set(folded.tokens) == {"the"}
    assert {"the", "The", "THE"} <= set(cased.tokens)
    assert (folded.spellings["fox"], folded.spellings["i"]) == ("Fox", "I")
    assert not {"the", "one", "look"} & set(folded.spellings)
    assert folded.unknown("The ZEBRA, the ZEBRA and the CAFE\u0301") == ["ZEBRA"]


def test_read_corpus_peak_memory_per_byte(book, write_file):
    read_corpus(book)
    file = write_file(BOOK.replace("\n", " ") * 50)  # one line, so that nothing can be done line by line
    tracemalloc.start()
    try:
        corpus = read_corpus(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * file.stat().st_size
    assert corpus.training.nbytes + corpus.held_out.nbytes == 4 * len(corpus)
