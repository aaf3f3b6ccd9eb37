import pytest

from fused_ntm import text
from tests.text.samples import BOOK, TINY


@pytest.fixture
def write_file(tmp_path):
    """Writes text or bytes to a file, without newline or encoding conversion."""

    def write_content(content, name="book.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "book.txt"
    file.write_bytes(BOOK.encode())
    return file


@pytest.fixture(scope="session")
def run(book):
    """A model that has learned the stories' pattern."""
    return text.train(book, out=book.parent / "run", epochs=12, dropout=0.05, learning_rate=0.02, **TINY)
