import pytest

from orch.errors import InputError
from orch.settings import load_settings


@pytest.fixture
def toml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "orch.toml"


def test_a_flag_beats_the_environment_which_beats_the_file(toml, monkeypatch):
    toml.write_text('store = "file"\naddress = "file"\ntoken = "file"')
    monkeypatch.setenv("ORCH_STORE", "environment")
    monkeypatch.setenv("ORCH_ADDRESS", "environment")
    monkeypatch.setenv("ORCH_TOKEN", "")

    found = load_settings(store="flag", address=None)

    assert (found.store, found.address, found.token) == ("flag", "environment", "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(toml, encoding):
    toml.write_bytes('# ours\r\nstore = "s3://bücket"\r\n'.encode(encoding))

    assert load_settings().store == "s3://bücket"


@pytest.mark.parametrize(
    ("text", "message"),
    [("store = s3://x", "not valid TOML"), ('stroe = "x"', "stroe: there is no")],
)
def test_a_mistake_in_the_file_is_named(toml, text, message):
    toml.write_text(text)

    with pytest.raises(InputError, match=message):
        load_settings()
