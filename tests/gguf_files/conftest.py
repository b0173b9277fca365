import pytest

import llama_cpp


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A Llama whose widths every type divides. Do not change it."""
    return llama_cpp.save(
        tmp_path_factory.mktemp("wide") / "model", hidden_size=256, intermediate_size=256, initializer_range=0.06
    )


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    """A tied Llama, with widths of 64 and 256. Do not change it."""
    return llama_cpp.save(tmp_path_factory.mktemp("narrow") / "model", intermediate_size=256, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    (path := tmp_path_factory.mktemp("prose") / "text.txt").write_text("\n".join(llama_cpp.CORPUS[:400]))
    return path
