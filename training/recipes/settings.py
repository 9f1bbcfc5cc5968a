"""The base class of the configs that `--set` changes."""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..data.records import DataError

Settings = Mapping[str, str]  # `--set` key -> the value as typed


class Config(BaseModel):
    """A field's `--set` key is its alias if it has one, and its name otherwise. `Field(exclude=True)` has no key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    def apply_settings(self, settings: Settings) -> Self:
        """Return a validated copy with those `settings` that this config has a key for."""
        keys = self.model_dump().keys()
        values = {field.alias or name: getattr(self, name) for name, field in type(self).model_fields.items()}
        try:
            return self.model_validate(values | {key: value for key, value in settings.items() if key in keys})
        except ValidationError as error:
            detail = error.errors()[0]
            setting = f" {detail['loc'][0]}={detail['input']}" if detail["loc"] else ""
            raise DataError(f"Invalid setting{setting}: {detail['msg'].removeprefix('Value error, ')}") from error
