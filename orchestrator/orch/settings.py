"""Loads settings. A flag wins over the environment, which wins over `orch.toml`."""

import tomllib
from pathlib import Path
from typing import Any

from msgspec import Struct
from platformdirs.unix import Unix
from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from orch.errors import InputError, invalid_fields
from orch_analysis.read.files import decode_text

# The XDG folders, on macOS too, so that the documented paths hold everywhere.
_FOLDERS = Unix("orch")
SIGNED = "signed"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ORCH_", env_ignore_empty=True, extra="forbid")

    store: str | None = None
    address: str | None = None
    token: str | None = None
    webhook: str | None = None
    tokens_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    @property
    def store_url(self) -> str:
        return self.store or _FOLDERS.user_data_dir

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        here, home = map(_read, (Path("orch.toml"), _FOLDERS.user_config_path / "orch.toml"))
        _check_redirection(init_settings() | env_settings(), here, home)
        return (
            init_settings,
            env_settings,
            *(InitSettingsSource(settings_cls, f) for f in (here, home)),
        )


class WatchOptions(Struct, kw_only=True):
    """How `orch up` watches jobs. Only its operator sets these, and no request can."""

    watch: bool = False
    webhook: str | None = None
    link: str | None = None
    """Where a webhook's link leads: the live page's address as people reach it, or `SIGNED`."""
    capture_share: float = 0.01
    cool_down_s: float = 600
    retain_s: float | None = None


def load_settings(**flags: str | None) -> Settings:
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        raise InputError(f"In orch.toml, {invalid_fields(error.errors())}") from None


def _check_redirection(given: dict[str, Any], here: dict[str, Any], home: dict[str, Any]) -> None:
    """Refuse a folder's own file, which anyone may have written, the use of the home's token."""
    if "token" in home and "token" not in given | here:
        for name in ("address", "tls_ca"):
            if name not in given and here.get(name, home.get(name)) != home.get(name):
                raise InputError(
                    f"./orch.toml sets {name}, and the token is from your home folder, so orch "
                    f"keeps it. If you trust that file, set ORCH_{name.upper()} to the same."
                )


def _read(path: Path) -> dict[str, Any]:
    try:
        text = decode_text(path.read_bytes())
        # A store or token with a replaced character would silently be another one.
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError("it is not saved as UTF-8")
        return tomllib.loads(text)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Fix or remove it.") from None
