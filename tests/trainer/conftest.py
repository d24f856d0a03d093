import pytest

from tests.trainer import bert


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """One file for all tests, since the cache of tokens goes by the path."""
    return bert.write_corpus(tmp_path_factory.mktemp("text") / "corpus.txt")


@pytest.fixture(scope="session")
def in_transformers(corpus):
    return bert.train_in_transformers(corpus)
