"""Settings come from a flag, then the environment, then `orch.toml`, then the default."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from orch.errors import InputError, invalid_fields


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ORCH_", env_ignore_empty=True, extra="forbid")

    store: str | None = None
    address: str | None = None
    token: str | None = None

    @property
    def store_url(self) -> str:
        return self.store or str(_xdg("XDG_DATA_HOME", ".local/share") / "orch")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        files = (Path("orch.toml"), _xdg("XDG_CONFIG_HOME", ".config") / "orch" / "orch.toml")
        from_files = (InitSettingsSource(settings_cls, _read(path)) for path in files)
        return init_settings, env_settings, *from_files


def load_settings(**flags: str | None) -> Settings:
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        raise InputError(f"In orch.toml, {invalid_fields(error.errors())}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Fix or remove it.") from None


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)
