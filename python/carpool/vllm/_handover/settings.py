"""What `kv_connector_extra_config` may hold."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Settings:
    listen: str | None = None
    advertise: str | None = None
    transport: str | None = None
    expiry: float = 30.0
    timeout: float = 10.0
    encrypt: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        known = [each.name for each in fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"CarpoolConnector has no setting {name!r}; it has {known}")
            if name in ("expiry", "timeout"):
                wanted, is_good = "a number of seconds", type(value) in (int, float) and value > 0
            elif name == "encrypt":
                wanted, is_good = "true or false", isinstance(value, bool)
            elif name == "transport":
                choices = "mapped", "copy", "ucx", "tcp"
                wanted, is_good = f"one of {choices}", str(value).strip().lower() in choices
            else:
                wanted, is_good = "a string", isinstance(value, str)
            if not is_good:
                raise ValueError(f"CarpoolConnector's {name} must be {wanted}, not {value!r}")
        return cls(**given)
